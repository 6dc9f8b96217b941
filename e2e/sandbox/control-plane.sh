# shellcheck shell=bash
# What runs inside the sandbox's one machine: a control plane, containerd, a kubelet and kube-proxy.

NODE_IP=10.250.0.1
NODE_IPV6=fd00:250::1
POD_RANGE=10.244.0.0/24
POD_RANGE_IPV6=fd00:244::/64
PKI=$NODE/pki
API=https://$NODE_IP:6443

# PID 1: private filesystems and a network with no way out, then it reaps orphans for good.
boot() {
  mount -t tmpfs -o mode=755 tmpfs /run
  mount_kernel_filesystems /
  mkdir -p "$NODE"/{lib,log,home,etc,etc.work,logs}
  mount --bind "$NODE/lib" /var/lib
  mount --bind "$NODE/log" /var/log
  mount -t overlay -o "lowerdir=/etc,upperdir=$NODE/etc,workdir=$NODE/etc.work" overlay /etc
  mount --make-rshared / # new peer groups: unshare has already cut us off from the real machine
  rm -f /etc/resolv.conf
  : >/etc/resolv.conf
  printf '127.0.0.1 localhost\n%s host\n' "$NODE_IP" >/etc/hosts
  hostname host

  # A bridge without ports carries the node's address, and the default route leads nowhere.
  ip link set lo up
  # Checking each IPv6 address for a duplicate would hold every pod up by a second.
  sysctl -qw net.ipv6.conf.{all,default}.{disable_ipv6,accept_dad}=0
  ip link add lan0 type bridge
  ip address add "$NODE_IP/24" dev lan0
  ip address add "$NODE_IPV6/64" dev lan0 nodad
  ip link set lan0 up
  ip route add default dev lan0
  ip -6 route add default dev lan0
  sysctl -qw net.ipv4.ip_forward=1 net.ipv6.conf.all.forwarding=1 net.bridge.bridge-nf-call-ip{,6}tables=1
  touch "$NODE/booted"
  exec "$NODE/pause"
}

daemon() { setsid -f "$@" </dev/null >"$NODE/logs/${1##*/}.log" 2>&1; }

make_pki() (
  mkdir -p "$PKI" && cd "$PKI" || exit
  new_roots
  new_certificate apiserver /CN=apiserver "IP:$NODE_IP,IP:10.96.0.1,DNS:kubernetes.default.svc"
  new_certificate kubelet-serving /CN=host "IP:$NODE_IP,DNS:host"
  new_kubeconfig admin /O=system:masters/CN=admin "$API"
  new_kubeconfig controller-manager /CN=system:kube-controller-manager "$API"
  new_kubeconfig scheduler /CN=system:kube-scheduler "$API"
  new_kubeconfig proxy /CN=system:kube-proxy "$API"
  new_kubeconfig kubelet /O=system:nodes/CN=system:node:host "$API"
)

start_api_server() {
  daemon "$TOOLS/etcd/bin/etcd" --data-dir /var/lib/etcd --unsafe-no-fsync \
    --listen-client-urls http://127.0.0.1:2379 --advertise-client-urls http://127.0.0.1:2379
  daemon kube-apiserver --etcd-servers http://127.0.0.1:2379 --advertise-address "$NODE_IP" \
    --service-cluster-ip-range 10.96.0.0/16,fd00:96::/108 --authorization-mode Node,RBAC --allow-privileged \
    --enable-admission-plugins NodeRestriction,OwnerReferencesPermissionEnforcement --client-ca-file "$PKI/ca.crt" \
    --tls-cert-file "$PKI/apiserver.crt" --tls-private-key-file "$PKI/apiserver.key" \
    --service-account-issuer https://kubernetes.default.svc \
    --service-account-key-file "$PKI/sa.key" --service-account-signing-key-file "$PKI/sa.key" \
    --kubelet-client-certificate "$PKI/admin.crt" --kubelet-client-key "$PKI/admin.key" \
    --kubelet-certificate-authority "$PKI/ca.crt" --kubelet-preferred-address-types InternalIP \
    --feature-gates MutatingAdmissionPolicy=true --runtime-config admissionregistration.k8s.io/v1beta1=true
}

start_controllers() {
  daemon kube-controller-manager --kubeconfig "$PKI/controller-manager.conf" --leader-elect=false --secure-port 0 \
    --use-service-account-credentials --service-account-private-key-file "$PKI/sa.key" \
    --root-ca-file "$PKI/ca.crt" --kube-api-qps 200 --kube-api-burst 400 \
    --flex-volume-plugin-dir /var/lib/kubelet/volume-plugins
  daemon kube-scheduler --kubeconfig "$PKI/scheduler.conf" --leader-elect=false --secure-port 0
}

# configure_containerd ROOT HAS_SYSTEMD RANGE...: under systemd, pods are masqueraded, as nothing routes back to them.
configure_containerd() {
  mkdir -p "$1"/etc/{containerd,cni/net.d}
  cat >"$1/etc/containerd/config.toml" <<END
version = 2
disabled_plugins = ["io.containerd.internal.v1.opt"]
[plugins."io.containerd.grpc.v1.cri"]
  sandbox_image = "registry.k8s.io/pause:3.10.1"
  # Lowering oom_score_adj needs CAP_SYS_RESOURCE, which a sandboxed root may lack.
  restrict_oom_score_adj = true
  cni = {bin_dir = "/usr/lib/cni", conf_dir = "/etc/cni/net.d"}
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
  runtime_type = "io.containerd.runc.v2"
  options = {SystemdCgroup = $2}
END
  jq -n --argjson masquerade "$2" '{cniVersion: "0.4.0", name: "pods", plugins: [
    {type: "bridge", bridge: "cni0", isDefaultGateway: true, hairpinMode: true, ipMasq: $masquerade,
     ipam: {type: "host-local", ranges: $ARGS.positional | map([{subnet: .}])}},
    {type: "portmap", capabilities: {portMappings: true}}]}' --args "${@:3}" >"$1/etc/cni/net.d/10-pods.conflist"
}

start_container_runtime() {
  configure_containerd / false "$POD_RANGE" "$POD_RANGE_IPV6"
  daemon containerd
  wait_for 60 ctr version
  provide_images registry.k8s.io/pause:3.10.1 registry.k8s.io/coredns/coredns:local
}

start_kubelet() {
  cat >"$NODE/kubelet.yaml" <<END
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
cgroupDriver: cgroupfs
failCgroupV1: false
failSwapOn: false
resolvConf: ""
volumePluginDir: /var/lib/kubelet/volume-plugins
# The disk is shared with everything else, and a collected image can't be pulled again.
imageGCHighThresholdPercent: 100
evictionHard: {memory.available: 100Mi}
containerRuntimeEndpoint: unix:///run/containerd/containerd.sock
clusterDNS: [10.96.0.10]
# Not the default, so that nothing can count on it.
clusterDomain: host.test
authentication: {x509: {clientCAFile: "$PKI/ca.crt"}}
tlsCertFile: "$PKI/kubelet-serving.crt"
tlsPrivateKeyFile: "$PKI/kubelet-serving.key"
END
  daemon kubelet --config "$NODE/kubelet.yaml" --kubeconfig "$PKI/kubelet.conf" --node-ip "$NODE_IP,$NODE_IPV6"
  # nf_conntrack_max is machine-wide; 0 tells kube-proxy to leave it alone.
  daemon kube-proxy --kubeconfig "$PKI/proxy.conf" --cluster-cidr "$POD_RANGE,$POD_RANGE_IPV6" \
    --conntrack-max-per-core 0 --oom-score-adj 0
}

start_kubernetes() {
  make_pki
  start_api_server
  start_container_runtime
  wait_for 120 kubectl get --raw /readyz
  start_controllers
  start_kubelet
  { cat "$SANDBOX/dns.yaml"; echo ---; storage; } | kubectl create -f - >/dev/null
  setsid -f "$SANDBOX/cluster.sh" "$NAME" inside recycle_volumes </dev/null >"$NODE/logs/volumes.log" 2>&1
  kubectl -n kube-system rollout status deployment/coredns --timeout=180s >/dev/null
}
