# For people, through the NodePort of a local cluster. Elsewhere, name a node here and in the server's sans.
apiVersion: matryoshka.onmetal.de/v1alpha1
kind: Kubeconfig
metadata:
  name: demo-admin
spec:
  secretName: demo-admin-kubeconfig
  currentContext: demo
  contexts:
  - name: demo
    context: {cluster: demo, user: admin}
  clusters:
  - name: demo
    cluster:
      server: https://127.0.0.1:30443
      certificateAuthoritySecret: {name: demo-admin}
  users:
  - name: admin
    user:
      clientCertificateSecret: {name: demo-admin}
      clientKeySecret: {name: demo-admin}
---
apiVersion: matryoshka.onmetal.de/v1alpha1
kind: Kubeconfig
metadata:
  name: demo-controller-manager
spec:
  secretName: demo-controller-manager-kubeconfig
  currentContext: demo
  contexts:
  - name: demo
    context: {cluster: demo, user: controller-manager}
  clusters:
  - name: demo
    cluster:
      server: https://demo
      certificateAuthoritySecret: {name: demo-controller-manager}
  users:
  - name: controller-manager
    user:
      clientCertificateSecret: {name: demo-controller-manager}
      clientKeySecret: {name: demo-controller-manager}
---
apiVersion: matryoshka.onmetal.de/v1alpha1
kind: Kubeconfig
metadata:
  name: demo-scheduler
spec:
  secretName: demo-scheduler-kubeconfig
  currentContext: demo
  contexts:
  - name: demo
    context: {cluster: demo, user: scheduler}
  clusters:
  - name: demo
    cluster:
      server: https://demo
      certificateAuthoritySecret: {name: demo-scheduler}
  users:
  - name: scheduler
    user:
      clientCertificateSecret: {name: demo-scheduler}
      clientKeySecret: {name: demo-scheduler}
