# Takes over a control plane that kubeadm made. docs/import.md has the steps, and the Secrets `keys` and `store`.
apiVersion: matryoshka.onmetal.de/v1alpha1
kind: ControlPlane
metadata:
  name: hosted
spec:
  # These are as in the ConfigMap kubeadm-config, and in the old API server's flags.
  version: 1.37.4
  network:
    serviceCIDRs: [10.96.0.0/12]
    podCIDRs: [10.244.0.0/16]
  serviceAccountIssuers: [https://kubernetes.default.svc.cluster.local]
  import:
    secret: {name: keys}
  etcd:
    external:
      servers: [https://192.0.2.10:2379]
      prefix: /registry
      certificateAuthoritySecret: {name: store}
      keySecret: {name: store}
  expose:
    # What the workers dial.
    host: api.old.example
    port: 6443
    # If that leads through a Service of this namespace, name it. Otherwise give a type, such as LoadBalancer.
    # adoptService: legacy
