# For `clusterctl generate cluster`. Add your infrastructure provider's cluster and workers.
apiVersion: cluster.x-k8s.io/v1beta2
kind: Cluster
metadata:
  name: ${CLUSTER_NAME}
spec:
  controlPlaneRef: {apiGroup: matryoshka.onmetal.de, kind: ControlPlane, name: "${CLUSTER_NAME}"}
---
apiVersion: matryoshka.onmetal.de/v1alpha1
kind: ControlPlane
metadata:
  name: ${CLUSTER_NAME}
spec:
  version: ${KUBERNETES_VERSION}
  replicas: ${CONTROL_PLANE_MACHINE_COUNT:=1}
  expose:
    type: ${CONTROL_PLANE_EXPOSE:=LoadBalancer}
