# Every ControlPlane that names no class gets these, and can't change what is locked.
apiVersion: matryoshka.onmetal.de/v1alpha1
kind: ControlPlaneClass
metadata:
  name: standard
spec:
  default: true
  defaults:
    pods:
      nodeSelector: {pool: control-planes}
      tolerations: [{key: pool, value: control-planes, effect: NoSchedule}]
      priorityClassName: control-planes
      imagePullSecrets: [{name: mirror}]
    resources:
      apiServer: {requests: {cpu: 100m, memory: 320Mi}, limits: {cpu: "2", memory: 2Gi}}
      sidecar: {requests: {cpu: 5m, memory: 16Mi}, limits: {cpu: "1", memory: 128Mi}}
      controllerManager: {requests: {cpu: 25m, memory: 128Mi}, limits: {cpu: "1", memory: 512Mi}}
      scheduler: {requests: {cpu: 10m, memory: 64Mi}, limits: {cpu: "1", memory: 256Mi}}
      etcd: {requests: {cpu: 50m, memory: 64Mi}, limits: {cpu: "1", memory: 1Gi}}
      sites: {requests: {cpu: 10m, memory: 32Mi}, limits: {cpu: "1", memory: 128Mi}}
    etcd:
      managed:
        storage: {size: 4Gi}
    backup:
      enabled: true
    deletionPolicy: Retain
  locked: [imageRegistry, pods, backup.enabled, backup.schedule]
