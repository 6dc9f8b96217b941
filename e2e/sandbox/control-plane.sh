# shellcheck shell=bash
# The host cluster's control plane, as plain processes on its first node.

PKI=$CLUSTER_DIRECTORY/pki
API=https://$NODE_IP:6443

make_pki() (
  mkdir -p "$PKI" && cd "$PKI" || exit
  new_roots
  new_certificate apiserver /CN=apiserver "IP:$NODE_IP,IP:10.96.0.1,DNS:kubernetes.default.svc"
  new_kubeconfig admin /O=system:masters/CN=admin "$API"
  new_kubeconfig controller-manager /CN=system:kube-controller-manager "$API"
  new_kubeconfig scheduler /CN=system:kube-scheduler "$API"
  new_kubeconfig proxy /CN=system:kube-proxy "$API"
)

start_api_server() {
  daemon "$ETCD_PROGRAMS/etcd" --data-dir /var/lib/etcd --unsafe-no-fsync \
    --listen-client-urls http://127.0.0.1:2379 --advertise-client-urls http://127.0.0.1:2379
  # It listens on one address, so that the load balancers on this node can use its port on theirs.
  daemon kube-apiserver --etcd-servers=http://127.0.0.1:2379 --advertise-address "$NODE_IP" --bind-address "$NODE_IP" \
    --service-cluster-ip-range 10.96.0.0/16,fd00:96::/108 --authorization-mode Node,RBAC --allow-privileged \
    --enable-admission-plugins NodeRestriction,OwnerReferencesPermissionEnforcement --client-ca-file "$PKI/ca.crt" \
    --tls-cert-file "$PKI/apiserver.crt" --tls-private-key-file "$PKI/apiserver.key" \
    --service-account-issuer https://kubernetes.default.svc \
    --service-account-key-file "$PKI/sa.key" --service-account-signing-key-file "$PKI/sa.key" \
    --kubelet-client-certificate "$PKI/admin.crt" --kubelet-client-key "$PKI/admin.key" \
    --kubelet-certificate-authority "$PKI/ca.crt" --kubelet-preferred-address-types InternalIP
}

start_controllers() {
  daemon kube-controller-manager --kubeconfig "$PKI/controller-manager.conf" --leader-elect=false --secure-port 0 \
    --use-service-account-credentials --service-account-private-key-file "$PKI/sa.key" \
    --root-ca-file "$PKI/ca.crt" --kube-api-qps 200 --kube-api-burst 400 \
    --flex-volume-plugin-dir /var/lib/kubelet/volume-plugins
  daemon kube-scheduler --kubeconfig "$PKI/scheduler.conf" --leader-elect=false --secure-port 0
}

# start_cluster NODES: as with kind, one node also runs the control plane, and several stand beside a node that runs only that.
start_cluster() {
  local number node
  configure_network host
  make_pki
  start_api_server
  wait_for 120 kubectl get --raw /readyz
  start_controllers
  kubectl create -f "$SANDBOX/system.yaml" >/dev/null
  add_node host
  if (($1 > 1)); then
    await_node host
    kubectl taint node host node-role.kubernetes.io/control-plane:NoSchedule >/dev/null
    for ((number = 1; number <= $1; number++)); do add_node "node-$number"; done
  fi
  daemon_of_ours recycle_volumes
  daemon_of_ours serve_load_balancers
  for node in $(node_names); do await_node "$node"; done
  kubectl -n kube-system rollout status deployment/coredns --timeout=180s >/dev/null
}

await_node() { wait_for 180 kubectl wait --for condition=Ready "node/$1" --timeout 5s; }
