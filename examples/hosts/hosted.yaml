# A hosted control plane, and one worker. 192.0.2.1 is a node of the host cluster.
apiVersion: devops.k8s.io/v1
kind: Cluster
metadata:
  name: site
spec:
  clusterType: hosted
  version: 1.37.4
  publicAlternativeNames: [192.0.2.1]
  features:
    hooks: {cniInstall: flannel}
---
apiVersion: devops.k8s.io/v1
kind: Machine
metadata:
  name: worker-1
spec:
  clusterName: site
  machine:
    ip: 192.0.2.11
    username: admin
    credentialsSecret: {name: ssh}
    labels: {topology.kubernetes.io/zone: north}
