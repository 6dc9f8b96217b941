# shellcheck shell=bash
# A kind cluster, for any machine with Docker. Its kubeconfig stays out of ~/.kube.

IMAGE_TAG=local
KIND_CLUSTER=matryoshka-$CLUSTER
KIND_KUBECONFIG=$MATRYOSHKA_CACHE/clusters/$CLUSTER.kubeconfig
FIRST_NODE=$KIND_CLUSTER-control-plane
# shellcheck disable=SC2034 # part of a provider's interface
CLI=$TARGET/debug/matryoshka
# The demo has the example's own port. The tests leave it free, so that both can run.
if [[ $CLUSTER == demo || ${ON_NODE_NETWORK:-} ]]; then TENANT_PORT=30443; else TENANT_PORT=30444; fi

kind() { KUBECONFIG=$KIND_KUBECONFIG "$TOOLS/kind/bin/kind" "$@"; }

# kind_configuration NODES. Docker Desktop has no IPv6, and the demo needs none.
kind_configuration() {
  local number family=ipv4
  if [[ $CLUSTER != demo && $(uname) == Linux ]]; then family=dual; fi
  cat <<END
apiVersion: kind.x-k8s.io/v1alpha4
kind: Cluster
networking: {ipFamily: $family}
# Not the default, so that nothing can count on it.
kubeadmConfigPatches: ["{kind: ClusterConfiguration, networking: {dnsDomain: host.test}}"]
nodes:
- role: control-plane
  extraPortMappings:
  - {containerPort: 30443, hostPort: $TENANT_PORT, listenAddress: 127.0.0.1}
END
  for ((number = 1; $1 > 1 && number <= $1; number++)); do echo '- role: worker'; done
}

cluster_up() {
  "$REPO/scripts/tools.sh" clients kind "kubectl-$KUBE_VERSION"
  mkdir -p "$MATRYOSHKA_CACHE/clusters"
  cluster_down
  kind_configuration "$1" | kind create cluster --name "$KIND_CLUSTER" --wait 5m --config -
  kind get kubeconfig --name "$KIND_CLUSTER" --internal >"$KIND_KUBECONFIG.internal"
}

cluster_is_up() { kind get kubeconfig --name "$KIND_CLUSTER" >/dev/null 2>&1; }

cluster_down() { if cluster_is_up; then kind delete cluster --name "$KIND_CLUSTER"; fi; }

first_node_pid() { docker inspect --format '{{.State.Pid}}' "$FIRST_NODE"; }

# It needs a Docker that runs on this very kernel. The node gets the addresses that the namespace cluster's has.
use_node_network() {
  [[ $(uname) == Linux && $(as_root nsenter -t "$(first_node_pid)" --uts hostname) == "$FIRST_NODE" ]] || return
  node_exec "$FIRST_NODE" sh -ec 'ip address replace 10.250.0.1/32 dev lo; ip address replace fd00:250::1/128 dev lo'
  ON_NODE_NETWORK=true
}

cluster_exec() {
  [[ ${ON_NODE_NETWORK:-} ]] || { KUBECONFIG=$KIND_KUBECONFIG "$@"; return; }
  # The command keeps this machine's files, but for the node's /etc/hosts, which has the name in the internal kubeconfig.
  # shellcheck disable=SC2016 # for the inner shell
  as_root nsenter -t "$(first_node_pid)" --net --pid unshare --mount-proc \
    env -i PATH="$PATH" HOME=/root MATRYOSHKA_CACHE="$MATRYOSHKA_CACHE" CARGO_TARGET_DIR="$TARGET" \
    ON_NODE_NETWORK=true KUBECONFIG="$KIND_KUBECONFIG.internal" \
    sh -ec 'hosts=$(mktemp); cat /proc/1/root/etc/hosts >"$hosts"; mount --bind "$hosts" /etc/hosts; exec "$@"' - "$@"
}

load_operator_image() {
  "$REPO/scripts/tools.sh" rust
  cargo build --locked --manifest-path "$REPO/Cargo.toml" --bin matryoshka
  docker build --tag "matryoshka:$IMAGE_TAG" "$REPO"
  kind load docker-image --name "$KIND_CLUSTER" "matryoshka:$IMAGE_TAG"
}

# Pulled ahead, so that no scenario's deadline depends on the network.
load_images() {
  local node image
  for node in $(kind get nodes --name "$KIND_CLUSTER"); do
    for image; do node_exec "$node" crictl pull "$image" >/dev/null; done
  done
}

save_node_logs() { kind export logs --name "$KIND_CLUSTER" "$1"; }

# A node's container has the node's name.
node_exec() { docker exec "$@"; }

node_kill() { docker kill "$1" >/dev/null; }

node_start() { docker start "$1" >/dev/null; }

# Leaving Docker's network would change the node's address.
# shellcheck disable=SC2016 # for the node's shell
node_disconnect() { node_exec "$1" sh -ec 'for chain in PREROUTING OUTPUT; do iptables -t raw -I $chain -j DROP; done'; }

# shellcheck disable=SC2016 # for the node's shell
node_connect() { node_exec "$1" sh -ec 'for chain in PREROUTING OUTPUT; do iptables -t raw -D $chain -j DROP; done'; }
