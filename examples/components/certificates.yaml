# Three roots: the cluster's CA, etcd's CA and the key that signs service-account tokens.
apiVersion: matryoshka.onmetal.de/v1alpha1
kind: KubeCertificate
metadata:
  name: demo-ca
spec:
  secretName: demo-ca
  isCA: true
---
# A CA of its own, so that no client of the cluster can talk to etcd.
apiVersion: matryoshka.onmetal.de/v1alpha1
kind: KubeCertificate
metadata:
  name: demo-etcd-ca
spec:
  secretName: demo-etcd-ca
  isCA: true
---
apiVersion: matryoshka.onmetal.de/v1alpha1
kind: KubeCertificate
metadata:
  name: demo-service-accounts
spec:
  secretName: demo-service-accounts
  duration: 87600h
---
apiVersion: matryoshka.onmetal.de/v1alpha1
kind: KubeCertificate
metadata:
  name: demo-etcd
spec:
  secretName: demo-etcd
  issuerSecret: {name: demo-etcd-ca}
  sans: [demo-etcd]
---
apiVersion: matryoshka.onmetal.de/v1alpha1
kind: KubeCertificate
metadata:
  name: demo-etcd-client
spec:
  secretName: demo-etcd-client
  issuerSecret: {name: demo-etcd-ca}
  usages: [Client]
---
apiVersion: matryoshka.onmetal.de/v1alpha1
kind: KubeCertificate
metadata:
  name: demo-apiserver
spec:
  secretName: demo-apiserver
  issuerSecret: {name: demo-ca}
  usages: [Server]
  sans: [demo, 127.0.0.1, 10.112.0.1, kubernetes.default.svc]
---
apiVersion: matryoshka.onmetal.de/v1alpha1
kind: KubeCertificate
metadata:
  name: demo-admin
spec:
  secretName: demo-admin
  issuerSecret: {name: demo-ca}
  usages: [Client]
  commonName: admin
  groups: ["system:masters"]
---
apiVersion: matryoshka.onmetal.de/v1alpha1
kind: KubeCertificate
metadata:
  name: demo-controller-manager
spec:
  secretName: demo-controller-manager
  issuerSecret: {name: demo-ca}
  usages: [Client]
  commonName: system:kube-controller-manager
---
apiVersion: matryoshka.onmetal.de/v1alpha1
kind: KubeCertificate
metadata:
  name: demo-scheduler
spec:
  secretName: demo-scheduler
  issuerSecret: {name: demo-ca}
  usages: [Client]
  commonName: system:kube-scheduler
