apiVersion: matryoshka.onmetal.de/v1alpha1
kind: KubeAPIServer
metadata:
  name: demo
spec:
  version: 1.37.4
  serviceCIDRs: [10.112.0.0/16]
  etcd:
    servers: ["https://demo-etcd:2379"]
    certificateAuthoritySecret: {name: demo-etcd-client}
    keySecret: {name: demo-etcd-client}
  secureServing:
    secret: {name: demo-apiserver}
  authentication:
    # Every certificate's Secret holds its CA as ca.crt, so the CA's key stays out of this pod.
    clientCertificateSecret: {name: demo-apiserver}
  serviceAccount:
    issuer: https://kubernetes.default.svc
    keySecret: {name: demo-service-accounts}
    signingKeySecret: {name: demo-service-accounts}
---
apiVersion: v1
kind: Service
metadata:
  name: demo
spec:
  type: NodePort
  selector:
    matryoshka.onmetal.de/app: kubeapiserver-demo
  ports:
  - {name: https, port: 443, targetPort: https, nodePort: 30443}
---
apiVersion: matryoshka.onmetal.de/v1alpha1
kind: KubeControllerManager
metadata:
  name: demo-controller-manager
spec:
  version: 1.37.4
  generic:
    kubeconfigSecret: {name: demo-controller-manager-kubeconfig}
  shared:
    clusterName: demo
  serviceAccountController:
    privateKeySecret: {name: demo-service-accounts}
    rootCertificateSecret: {name: demo-ca}
  csrSigningController:
    clusterSigningSecret: {name: demo-ca}
  extraArgs: [--kube-api-qps=200, --kube-api-burst=400]
---
apiVersion: matryoshka.onmetal.de/v1alpha1
kind: KubeScheduler
metadata:
  name: demo-scheduler
spec:
  version: 1.37.4
  componentConfig:
    kubeconfigSecret: {name: demo-scheduler-kubeconfig}
