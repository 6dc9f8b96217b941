# shellcheck shell=bash
# The cluster of e2e/sandbox, for Linux without Docker. Nothing reaches it but through cluster_exec.

# shellcheck disable=SC2034 # part of a provider's interface
IMAGE_TAG=${PROFILE:-dev} TENANT_PORT=30443 ON_NODE=env CLI=$TARGET/static/${PROFILE:-dev}/matryoshka

sandbox() {
  as_root env MATRYOSHKA_CACHE="$MATRYOSHKA_CACHE" CARGO_TARGET_DIR="$TARGET" \
    "$REPO/e2e/sandbox/cluster.sh" "$CLUSTER" "$@"
}

cluster_up() {
  [[ $(uname) == Linux ]] || die "start Docker: without it, a cluster can be made only on Linux"
  "$REPO/scripts/tools.sh" rust clients sandbox etcd "kubernetes-$KUBE_VERSION"
  sandbox up
}

cluster_is_up() { sandbox is-up; }

cluster_down() { sandbox down; }

cluster_exec() { sandbox exec "$@"; }

load_operator_image() {
  "$REPO/scripts/static-binary.sh" "$IMAGE_TAG" >/dev/null
  sandbox images "docker.io/library/matryoshka:$IMAGE_TAG"
}

load_images() {
  local image
  for image; do
    [[ $image != registry.k8s.io/kube-* ]] || "$REPO/scripts/tools.sh" "kubernetes-${image##*:v}"
  done
  sandbox images "$@"
}

save_node_logs() { cp -R "$MATRYOSHKA_CACHE/clusters/$CLUSTER/logs" "$1"; }
