# It survives the loss of any one pod or node, and workers outside the host can reach it.
apiVersion: matryoshka.onmetal.de/v1alpha1
kind: ControlPlane
metadata:
  name: production
spec:
  version: 1.37.4
  replicas: 2
  expose:
    type: LoadBalancer
    host: api.team-a.example
  etcd:
    managed:
      replicas: 3
      storage:
        size: 10Gi
  apiServer:
    overlay:
      spec:
        apiServerContainer:
          resources:
            requests: {cpu: 500m, memory: 1Gi}
