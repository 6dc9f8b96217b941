# Three Hetzner servers for the ControlPlane "demo". The Secret "hetzner" has the key `token`.
apiVersion: matryoshka.onmetal.de/v1alpha1
kind: NodeDeployment
metadata:
  name: batch
spec:
  clusterName: demo
  replicas: 3
  credentialsSecret: {name: hetzner}
  datacenter:
    hetzner: {location: fsn1}
  template:
    cloud:
      hetzner: {type: cx33}
    operatingSystem:
      ubuntu: {}
    taints:
    - {key: batch, effect: NoSchedule}
