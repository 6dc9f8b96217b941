# shellcheck shell=bash
# The host cluster's nodes. `host` is the sandbox's own machine, and `node-N` is a machine inside it.
# Call these from inside the cluster.

NODE_IP=10.250.0.1
NODES=$CLUSTER_DIRECTORY/nodes
POD_RANGES=10.244.0.0/16,fd00:244::/56

node_number() { if [[ $1 == host ]]; then echo 0; else echo "${1#node-}"; fi; }

# node_addresses NAME: its IPv4 and IPv6 address, and its two ranges for pods.
node_addresses() {
  local number suffix=1
  number=$(node_number "$1")
  ((number == 0)) || suffix=$((100 + number))
  echo "10.250.0.$suffix fd00:250::$suffix 10.244.$number.0/24 fd00:244:0:$number::/64"
}

node_directory() { if [[ $1 == host ]]; then echo "$CLUSTER_DIRECTORY"; else echo "$NODES/$1"; fi; }

# Prints the nodes whose machines run.
node_names() {
  local directory
  echo host
  for directory in "$NODES"/*; do ! machine_pid "$directory" >/dev/null || echo "${directory##*/}"; done
}

# node_exec NAME COMMAND...
node_exec() {
  if [[ $1 == host ]]; then
    command "${@:2}"
  else
    (join_cgroups "$NODES/$1" && exec nsenter -t "$(machine_pid "$NODES/$1")" --all "${WITHOUT_MACHINE_CAPABILITIES[@]}" "${@:2}")
  fi
}

# boot NAME: runs as PID 1. It sets up private filesystems, and then reaps orphans for good.
boot() {
  local directory
  directory=$(node_directory "$1")
  mount -t tmpfs -o mode=755 tmpfs /run
  mount_kernel_filesystems /
  mkdir -p "$directory"/{lib,log,home,etc,etc.work,logs}
  mount --bind "$directory/lib" /var/lib
  mount --bind "$directory/log" /var/log
  mount -t overlay -o "lowerdir=/etc,upperdir=$directory/etc,workdir=$directory/etc.work" overlay /etc
  mount --make-rshared / # new peer groups: unshare has already cut us off from the real machine
  rm -f /etc/resolv.conf
  : >/etc/resolv.conf
  printf '127.0.0.1 localhost\n%s host\n' "$NODE_IP" >/etc/hosts
  hostname "$1"
  ip link set lo up
  # Checking each IPv6 address for a duplicate would hold every pod up by a second.
  sysctl -qw net.ipv6.conf.{all,default}.{disable_ipv6,accept_dad}=0
  sysctl -qw net.ipv4.ip_forward=1 net.ipv6.conf.all.forwarding=1 net.bridge.bridge-nf-call-ip{,6}tables=1
  # A bridge without ports carries the first node's address, and the default route leads nowhere.
  [[ $1 != host ]] || ip link add lan0 type bridge
  touch /run/booted
  exec "$CLUSTER_DIRECTORY/pause"
}

# daemon COMMAND...: starts it again whenever it ends, as an init system would.
daemon() {
  # shellcheck disable=SC2016 # for the inner shell
  setsid -f sh -c 'while true; do "$@"; sleep 0.2; done' daemon "$@" </dev/null \
    >>"$CLUSTER_DIRECTORY/logs/$(hostname)-${LOG_NAME:-${1##*/}}.log" 2>&1
}

daemon_of_ours() { LOG_NAME=$1 daemon "$SANDBOX/cluster.sh" "$NAME" inside "$1"; }

# configure_containerd ROOT HAS_SYSTEMD PAUSE_IMAGE RANGE...: under systemd, pods are masqueraded, as nothing routes back to them.
configure_containerd() {
  mkdir -p "$1"/etc/{containerd,cni/net.d}
  cat >"$1/etc/containerd/config.toml" <<END
version = 2
disabled_plugins = ["io.containerd.internal.v1.opt"]
[plugins."io.containerd.grpc.v1.cri"]
  sandbox_image = "$3"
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
    {type: "portmap", capabilities: {portMappings: true}}]}' --args "${@:4}" >"$1/etc/cni/net.d/10-pods.conflist"
}

# configure_network NAME: runs on the node. Pods of all nodes reach each other by plain routes.
configure_network() {
  local address address6 range range6 other
  read -r address address6 _ < <(node_addresses "$1")
  ip address add "$address/24" dev lan0
  ip address add "$address6/64" dev lan0 nodad
  ip link set lan0 up
  ip route add default dev lan0
  ip -6 route add default dev lan0
  for other in host node-{1..9}; do
    [[ $other != "$1" ]] || continue
    read -r address address6 range range6 < <(node_addresses "$other")
    ip route add "$range" via "$address"
    ip route add "$range6" via "$address6"
  done
}

start_kubelet() {
  cat >/etc/kubelet.yaml <<END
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
tlsCertFile: "$PKI/$1-serving.crt"
tlsPrivateKeyFile: "$PKI/$1-serving.key"
END
  daemon kubelet --config /etc/kubelet.yaml --kubeconfig "$PKI/$1.conf" --node-ip "$2"
  # nf_conntrack_max is machine-wide; 0 tells kube-proxy to leave it alone.
  daemon kube-proxy --kubeconfig "$PKI/proxy.conf" --cluster-cidr $POD_RANGES --conntrack-max-per-core 0 --oom-score-adj 0
}

# The enforcer must be built, so a cluster of packaged programs has none. It looks for its credentials where a pod has them.
start_network_policies() {
  local account=/run/secrets/kubernetes.io/serviceaccount
  [[ $PROGRAMS != packaged ]] || return 0
  install -D "$PKI/ca.crt" $account/ca.crt
  kubectl -n kube-system create token network-policies --duration 720h >$account/token
  daemon_of_ours enforce_network_policies
  # Its own rules need the queue statement of nftables, which some kernels lack. These hand it every connection of a pod.
  local range tables=iptables side
  for range in ${POD_RANGES/,/ }; do
    for side in --source --destination; do
      $tables -t mangle -A FORWARD $side "$range" -m conntrack --ctstate NEW -j NFQUEUE --queue-num 100
    done
    tables=ip6tables
  done
}

# Now and then the enforcer fails to open its queue. It doesn't exit then, and no pod on its node can connect.
enforce_network_policies() {
  KUBERNETES_SERVICE_HOST=$NODE_IP KUBERNETES_SERVICE_PORT=6443 "$TOOLS/network-policies/bin/kube-network-policies" --disable-nri &
  (wait_for 15 grep -q . /proc/net/netfilter/nfnetlink_queue) || kill -KILL $!
  wait
}

# start_services NAME: runs on the node.
start_services() {
  local address address6 range range6
  read -r address address6 range range6 < <(node_addresses "$1")
  configure_containerd / false "$(pause_image "$KUBE_VERSION")" "$range" "$range6"
  daemon containerd
  wait_for 60 ctr version
  import_images command "$(pause_image "$KUBE_VERSION")" registry.k8s.io/coredns/coredns:local
  start_kubelet "$1" "$address,$address6"
  start_network_policies
}

# add_node NAME
add_node() {
  local address
  read -r address _ < <(node_addresses "$1")
  (
    cd "$PKI" || exit
    new_certificate "$1-serving" "/CN=$1" "IP:$address,DNS:$1"
    new_kubeconfig "$1" "/O=system:nodes/CN=system:node:$1" "$API"
  )
  if [[ $1 == host ]]; then start_services host; else node_start "$1"; fi
  create_volumes "$1"
}

# node_start NAME: also starts one that was killed, with its disk as it was.
node_start() {
  mkdir -p "$NODES/$1"
  machine_start "$NODES/$1" "$SANDBOX/cluster.sh" "$NAME" inside boot "$1"
  POLL=0.05 wait_for 30 node_exec "$1" test -e /run/booted
  ip link add "$1" up master lan0 type veth peer name lan0 netns "$(machine_pid "$NODES/$1")"
  node_exec "$1" "$SANDBOX/cluster.sh" "$NAME" inside configure_network "$1"
  node_exec "$1" "$SANDBOX/cluster.sh" "$NAME" inside start_services "$1"
}

node_disconnect() { ip link set "$1" nomaster; }

node_connect() { ip link set "$1" master lan0; }

# As in a power failure, its peers get no word that their connections have ended.
node_kill() {
  ip link delete "$1"
  machine_kill "$NODES/$1"
}
