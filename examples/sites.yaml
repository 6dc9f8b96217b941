# A unit for each value of the Nodes' zone label. Each Node gets site=<its zone>.
apiVersion: site.superedge.io/v1alpha1
kind: NodeGroup
metadata:
  name: site
spec:
  autofindnodekeys: [topology.kubernetes.io/zone]
  workload:
  - {name: kube-system/kube-proxy, type: DaemonSet}
---
# Keeps the Nodes with a camera for the pods that tolerate that.
apiVersion: site.superedge.io/v1alpha1
kind: NodeUnit
metadata:
  name: cameras
spec:
  selector:
    matchLabels: {example.com/camera: "true"}
  setnode:
    taints:
    - {key: example.com/camera, effect: NoSchedule}
