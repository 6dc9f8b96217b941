# shellcheck shell=bash
# Sourced with CLUSTER set. A provider sets:
#   IMAGE_TAG    the tag of our image
#   CLI          our binary
#   TENANT_PORT  a port on 127.0.0.1 that leads to NodePort 30443
#   FIRST_NODE   the node with the host's control plane, which is the only one unless several were asked for
# It defines, for use outside the cluster:
#   cluster_up NODES, cluster_is_up, cluster_down, cluster_exec COMMAND..., save_node_logs DIRECTORY,
#   load_operator_image, load_images REFERENCE..., and use_node_network, which fails if it can't put a scenario on FIRST_NODE
# and for use in a scenario:
#   node_exec NODE COMMAND..., and node_kill, node_start, node_disconnect and node_connect, each with a NODE

if [[ -z ${E2E_PROVIDER:-} ]]; then
  if docker info >/dev/null 2>&1; then E2E_PROVIDER=kind; else E2E_PROVIDER=namespace; fi
fi
case $E2E_PROVIDER in
  kind) . "$REPO/e2e/providers/kind.sh" ;;
  namespace) . "$REPO/e2e/providers/namespace.sh" ;;
  *) die "E2E_PROVIDER must be kind or namespace, not \"$E2E_PROVIDER\"" ;;
esac

load_etcd_image() { load_images "quay.io/coreos/etcd:v$1"; }

# load_control_plane_images VERSION
load_control_plane_images() {
  load_etcd_image "$(etcd_for "$1")"
  load_images "registry.k8s.io/kube-"{apiserver,controller-manager,scheduler}":v$1"
}

# in_cluster COMMAND...: with the cluster as kubectl's, and the choices that were made out here.
in_cluster() {
  cluster_exec env E2E_PROVIDER="$E2E_PROVIDER" PROGRAMS="$PROGRAMS" PROFILE="${PROFILE:-}" FOCUS="${FOCUS:-}" STORE="${STORE:-}" \
    MATRYOSHKA_UPSTREAM="${MATRYOSHKA_UPSTREAM:-}" MATRYOSHKA_COUNTERPARTS="${MATRYOSHKA_COUNTERPARTS:-}" "$@"
}
