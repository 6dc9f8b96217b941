# shellcheck shell=bash
# Sourced with CLUSTER set. A provider sets IMAGE_TAG; TENANT_PORT, which leads to NodePort 30443; CLI,
# our binary; and ON_NODE, the words that run a command on the node. It defines cluster_up, cluster_is_up,
# cluster_down, cluster_exec, load_operator_image, load_images and save_node_logs.

if [[ -z ${E2E_PROVIDER:-} ]]; then
  if docker info >/dev/null 2>&1; then E2E_PROVIDER=kind; else E2E_PROVIDER=namespace; fi
fi
case $E2E_PROVIDER in
  kind) . "$REPO/e2e/providers/kind.sh" ;;
  namespace) . "$REPO/e2e/providers/namespace.sh" ;;
  *) die "E2E_PROVIDER must be kind or namespace, not \"$E2E_PROVIDER\"" ;;
esac

# load_control_plane_images VERSION
load_control_plane_images() {
  load_images quay.io/coreos/etcd:v3.5.16 "registry.k8s.io/kube-"{apiserver,controller-manager,scheduler}":v$1"
}

# in_cluster COMMAND...: with the cluster as kubectl's, and what e2e/steps.sh needs to know.
in_cluster() {
  cluster_exec env E2E_PROVIDER="$E2E_PROVIDER" IMAGE_TAG="$IMAGE_TAG" TENANT_PORT="$TENANT_PORT" \
    CLI="$CLI" ON_NODE="$ON_NODE" MATRYOSHKA_UPSTREAM="${MATRYOSHKA_UPSTREAM:-}" "$@"
}
