# First-boot data for the three members of the etcd cluster "store".
apiVersion: bootstrap.cluster.x-k8s.io/v1beta1
kind: EtcdadmConfig
metadata:
  name: store-1
  labels: {cluster.x-k8s.io/cluster-name: store}
spec:
  cloudInitConfig: {version: 3.5.36}
---
apiVersion: bootstrap.cluster.x-k8s.io/v1beta1
kind: EtcdadmConfig
metadata:
  name: store-2
  labels: {cluster.x-k8s.io/cluster-name: store}
spec:
  cloudInitConfig: {version: 3.5.36}
---
apiVersion: bootstrap.cluster.x-k8s.io/v1beta1
kind: EtcdadmConfig
metadata:
  name: store-3
  labels: {cluster.x-k8s.io/cluster-name: store}
spec:
  cloudInitConfig: {version: 3.5.36}
