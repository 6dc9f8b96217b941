# For a ClusterClass, which names it like this:
#   controlPlane:
#     templateRef: {apiVersion: matryoshka.onmetal.de/v1alpha1, kind: ControlPlaneTemplate, name: hosted}
#     naming: {template: "{{ .cluster.name }}"}    # A Cluster that is created again then adopts its data.
apiVersion: matryoshka.onmetal.de/v1alpha1
kind: ControlPlaneTemplate
metadata:
  name: hosted
spec:
  template:
    metadata:
      labels: {tier: production}
    spec:
      expose: {type: LoadBalancer}
      etcd:
        managed: {replicas: 3}
