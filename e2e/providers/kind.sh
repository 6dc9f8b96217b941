# shellcheck shell=bash
# A kind cluster, for any machine with Docker. Its kubeconfig stays out of ~/.kube.

IMAGE_TAG=local
# The demo has the example's own port. The tests leave it free, so that both can run.
if [[ $CLUSTER == demo ]]; then TENANT_PORT=30443; else TENANT_PORT=30444; fi
KIND_CLUSTER=matryoshka-$CLUSTER
# shellcheck disable=SC2034 # part of a provider's interface
ON_NODE="docker exec $KIND_CLUSTER-control-plane" CLI=$TARGET/debug/matryoshka

kind() { KUBECONFIG=$MATRYOSHKA_CACHE/clusters/$CLUSTER.kubeconfig "$TOOLS/kind/bin/kind" "$@"; }

cluster_up() {
  "$REPO/scripts/tools.sh" clients kind
  mkdir -p "$MATRYOSHKA_CACHE/clusters"
  cluster_down
  kind create cluster --name "$KIND_CLUSTER" --wait 5m --config - <<END
apiVersion: kind.x-k8s.io/v1alpha4
kind: Cluster
nodes:
- role: control-plane
  extraPortMappings:
  - {containerPort: 30443, hostPort: $TENANT_PORT, listenAddress: 127.0.0.1}
END
}

cluster_is_up() { kind get kubeconfig --name "$KIND_CLUSTER" >/dev/null 2>&1; }

cluster_down() { if cluster_is_up; then kind delete cluster --name "$KIND_CLUSTER"; fi; }

cluster_exec() { KUBECONFIG=$MATRYOSHKA_CACHE/clusters/$CLUSTER.kubeconfig "$@"; }

load_operator_image() {
  "$REPO/scripts/tools.sh" rust
  cargo build --locked --manifest-path "$REPO/Cargo.toml" --bin matryoshka
  docker build --tag "matryoshka:$IMAGE_TAG" "$REPO"
  kind load docker-image --name "$KIND_CLUSTER" "matryoshka:$IMAGE_TAG"
}

# Pulled ahead, so that no scenario's deadline depends on the network.
load_images() {
  local image
  for image; do docker exec "$KIND_CLUSTER-control-plane" crictl pull "$image" >/dev/null; done
}

save_node_logs() { kind export logs --name "$KIND_CLUSTER" "$1"; }
