# Flux reads our conditions as they are, but would take a resource that has no status yet for ready.
apiVersion: kustomize.toolkit.fluxcd.io/v1
kind: Kustomization
metadata:
  name: control-planes
  namespace: flux-system
spec:
  interval: 10m
  path: ./control-planes
  prune: true
  sourceRef: {kind: GitRepository, name: flux-system}
  wait: true
  healthCheckExprs:
  - apiVersion: matryoshka.onmetal.de/v1alpha1
    kind: ControlPlane
    failed: status.conditions.exists(c, c.type == 'Stalled' && c.status == 'True')
    current: status.conditions.exists(c, c.type == 'UpToDate' && (c.status == 'True' || c.reason == 'Asleep'))
