# For a ClusterClass, whose spec.controlPlane.templateRef names it.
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
