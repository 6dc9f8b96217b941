# Two of three hosts become workers of the ControlPlane "demo". The third is a spare.
apiVersion: matryoshka.onmetal.de/v1alpha1
kind: NodeDeployment
metadata:
  name: rack
spec:
  clusterName: demo
  replicas: 2
  template:
    cloud:
      hosts:
        selector:
          matchLabels: {rack: r1}
    labels: {tier: batch}
---
apiVersion: matryoshka.onmetal.de/v1alpha1
kind: SSHHost
metadata: {name: r1-a, labels: {rack: r1}}
spec: {ip: 192.0.2.11, credentialsSecret: {name: ssh-key}}
---
apiVersion: matryoshka.onmetal.de/v1alpha1
kind: SSHHost
metadata: {name: r1-b, labels: {rack: r1}}
spec: {ip: 192.0.2.12, credentialsSecret: {name: ssh-key}}
---
apiVersion: matryoshka.onmetal.de/v1alpha1
kind: SSHHost
metadata: {name: r1-c, labels: {rack: r1}}
spec: {ip: 192.0.2.13, credentialsSecret: {name: ssh-key}}
