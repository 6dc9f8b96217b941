# shellcheck shell=bash
# What a careful person would make by hand: certificates made beforehand, all pods at once, probes every second.

BASELINE_PORT=30444 BASELINE_IP=10.96.0.101 NODE_IP=10.250.0.1

# baseline_certificates: in the current directory.
baseline_certificates() {
  new_roots
  new_certificate apiserver /CN=apiserver "IP:$NODE_IP,IP:127.0.0.1,IP:$BASELINE_IP"
  new_certificate etcd /CN=etcd "IP:127.0.0.1,DNS:etcd-0.etcd.$1.svc.host.test"
  new_kubeconfig admin /O=system:masters/CN=admin "https://$NODE_IP:$BASELINE_PORT"
  new_kubeconfig manager /CN=system:kube-controller-manager "https://$BASELINE_IP:$BASELINE_PORT"
  new_kubeconfig scheduler /CN=system:kube-scheduler "https://$BASELINE_IP:$BASELINE_PORT"
  sed -i "s|$PWD|/pki|g" manager.conf scheduler.conf
}

# api_server_flags DIRECTORY ETCD_URL
api_server_flags() {
  echo "--etcd-servers=$2 --etcd-cafile=$1/ca.crt --etcd-certfile=$1/etcd.crt --etcd-keyfile=$1/etcd.key" \
    "--secure-port=$BASELINE_PORT --advertise-address=$NODE_IP --service-cluster-ip-range=10.112.0.0/16" \
    "--authorization-mode=Node,RBAC --enable-bootstrap-token-auth --allow-privileged --client-ca-file=$1/ca.crt" \
    "--tls-cert-file=$1/apiserver.crt --tls-private-key-file=$1/apiserver.key" \
    "--service-account-issuer=https://kubernetes.default.svc --service-account-key-file=$1/sa.key" \
    "--service-account-signing-key-file=$1/sa.key --kubelet-preferred-address-types=InternalIP" \
    "--kubelet-client-certificate=$1/admin.crt --kubelet-client-key=$1/admin.key"
}

etcd_tls_flags() { echo "--client-cert-auth --trusted-ca-file=$1/ca.crt --cert-file=$1/etcd.crt --key-file=$1/etcd.key"; }

words() { jq -cn --arg words "$*" '$words | split(" ")'; }

# baseline_deployment BINARY FLAGS [CONTAINER_FIELD]
baseline_deployment() {
  cat <<END
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: $1}
spec:
  selector: {matchLabels: {app: $1}}
  template:
    metadata: {labels: {app: $1}}
    spec:
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 1
      volumes: [{name: pki, secret: {secretName: pki}}]
      containers:
      - name: $1
        image: registry.k8s.io/$1:v$KUBE_VERSION
        command: $(words "/usr/local/bin/$1" "$2")
        volumeMounts: [{name: pki, mountPath: /pki}]
        ${3:-}
END
}

# baseline_manifest NAMESPACE
baseline_manifest() {
  local etcd=https://etcd-0.etcd.$1.svc.host.test:2379
  kubectl create secret generic pki --from-file . --dry-run=client -o yaml
  cat <<END
---
{apiVersion: v1, kind: Service, metadata: {name: etcd}, spec: {clusterIP: None, selector: {app: etcd}, ports: [{port: 2379}]}}
---
apiVersion: v1
kind: Service
metadata: {name: api}
spec:
  type: NodePort
  clusterIP: $BASELINE_IP
  selector: {app: kube-apiserver}
  ports: [{port: $BASELINE_PORT, nodePort: $BASELINE_PORT}]
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: etcd}
spec:
  serviceName: etcd
  selector: {matchLabels: {app: etcd}}
  volumeClaimTemplates: [{metadata: {name: data}, spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 1Gi}}}}]
  template:
    metadata: {labels: {app: etcd}}
    spec:
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 1
      securityContext: {runAsUser: 1000, fsGroup: 1000}
      volumes: [{name: pki, secret: {secretName: pki}}]
      containers:
      - name: etcd
        image: quay.io/coreos/etcd:v$ETCD_VERSION
        command: $(words /usr/local/bin/etcd --data-dir=/data/etcd --listen-client-urls=https://0.0.0.0:2379 \
    "--advertise-client-urls=$etcd" --listen-metrics-urls=http://0.0.0.0:2381 \
    --listen-peer-urls=http://127.0.0.1:2380 "$(etcd_tls_flags /pki)")
        readinessProbe: {httpGet: {path: /health, port: 2381}, periodSeconds: 1}
        volumeMounts: [{name: pki, mountPath: /pki}, {name: data, mountPath: /data}]
END
  baseline_deployment kube-apiserver "$(api_server_flags /pki "$etcd")" \
    "readinessProbe: {httpGet: {path: /readyz, port: $BASELINE_PORT, scheme: HTTPS}, periodSeconds: 1}"
  baseline_deployment kube-controller-manager "$(echo --kubeconfig=/pki/manager.conf --use-service-account-credentials \
    --root-ca-file=/pki/ca.crt --service-account-private-key-file=/pki/sa.key \
    --cluster-signing-cert-file=/pki/ca.crt --cluster-signing-key-file=/pki/ca.key \
    '--controllers=*,bootstrapsigner,tokencleaner')"
  baseline_deployment kube-scheduler --kubeconfig=/pki/scheduler.conf
}
