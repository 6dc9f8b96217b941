# shellcheck shell=bash
# The cluster of e2e/sandbox, for Linux without Docker. Nothing reaches it but through cluster_exec.

# shellcheck disable=SC2034 # part of a provider's interface
IMAGE_TAG=${PROFILE:-dev} TENANT_PORT=30443 FIRST_NODE=host CLI=$TARGET/static/${PROFILE:-dev}/matryoshka

sandbox() {
  as_root env MATRYOSHKA_CACHE="$MATRYOSHKA_CACHE" CARGO_TARGET_DIR="$TARGET" PROGRAMS="$PROGRAMS" \
    "$REPO/e2e/sandbox/cluster.sh" "$CLUSTER" "$@"
}

# in_sandbox FUNCTION ARGUMENT...: runs one of e2e/sandbox, from inside the cluster.
in_sandbox() { "$REPO/e2e/sandbox/cluster.sh" "$CLUSTER" inside "$@"; }

cluster_up() {
  [[ $(uname) == Linux ]] || die "start Docker: without it, a cluster can be made only on Linux"
  "$REPO/scripts/tools.sh" rust clients sandbox "etcd-$ETCD_VERSION" "kubernetes-$KUBE_VERSION"
  [[ $PROGRAMS == packaged ]] || "$REPO/scripts/tools.sh" network-policies
  sandbox up "$1"
}

cluster_is_up() { sandbox is-up; }

cluster_down() { sandbox down; }

cluster_exec() { sandbox exec "$@"; }

# Every command in this cluster runs on its first node.
use_node_network() { :; }

load_operator_image() {
  "$REPO/scripts/static-binary.sh" "$IMAGE_TAG" >/dev/null
  sandbox images "docker.io/library/matryoshka:$IMAGE_TAG"
}

load_images() {
  local image
  for image; do
    case $image in
      registry.k8s.io/kube-*) "$REPO/scripts/tools.sh" "control-plane-${image##*:v}" ;;
      quay.io/coreos/etcd:*) "$REPO/scripts/tools.sh" "etcd-${image##*:v}" ;;
    esac
  done
  sandbox images "$@"
}

save_node_logs() { cp -R "$MATRYOSHKA_CACHE/clusters/$CLUSTER/logs" "$1"; }

node_exec() { in_sandbox node_exec "$@"; }

node_kill() { in_sandbox node_kill "$1"; }

node_start() { in_sandbox node_start "$1"; }

node_disconnect() { in_sandbox node_disconnect "$1"; }

node_connect() { in_sandbox node_connect "$1"; }
