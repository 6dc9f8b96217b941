# A kubeadm control plane on three hosts, which also run pods.
apiVersion: devops.k8s.io/v1
kind: Cluster
metadata:
  name: metal
spec:
  clusterType: baremetal
  version: 1.37.4
  features:
    enableMasterSchedule: true
    hooks: {cniInstall: flannel}
  machines:
  - {ip: 192.0.2.21, credentialsSecret: {name: ssh}}
  - {ip: 192.0.2.22, credentialsSecret: {name: ssh}}
  - {ip: 192.0.2.23, credentialsSecret: {name: ssh}}
