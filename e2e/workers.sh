# shellcheck shell=bash
# What the scenarios share whose workers are joined by hand, with stock kubeadm.

# nf_conntrack_max is machine-wide.
# shellcheck disable=SC2034 # for the scenarios
KUBE_PROXY="kubeProxy: {extraArgs: [--conntrack-max-per-core=0, --oom-score-adj=0]}"
# From 1.35, kubeadm refuses the cgroup v1 that the namespace cluster runs on.
KUBEADM_EXCEPTIONS=--ignore-preflight-errors=SystemVerification

prepare_workers() {
  needs_sandbox "its workers are machines in the namespace cluster"
  "$REPO/scripts/tools.sh" worker
}

# addon_images [VERSION]: what a tenant's own pods in kube-system need.
addon_images() {
  local version=${1:-$KUBE_VERSION}
  echo "docker.io/library/matryoshka:$IMAGE_TAG registry.k8s.io/kube-proxy:v$version $(core_dns_image "$version")"
}

# start_worker IMAGE...: with those, and the add-ons' images.
start_worker() {
  # shellcheck disable=SC2046 # a list of words
  in_sandbox worker_up $(addon_images "${WORKER_VERSION:-}") "$@"
}

worker() { in_sandbox worker_exec "$@"; }

# join_host CONTROL_PLANE N NAME: returns once the node is ready.
join_host() {
  local command
  command=$(matryoshka join-command "$1" --ttl 10m 2>/dev/null)
  quietly in_sandbox host_exec "$2" sh -c "$command $KUBEADM_EXCEPTIONS"
  # kubeadm may return before the kubelet has registered.
  eventually within "$1" wait --for condition=Ready "node/$3" --timeout 15s
}

join_worker() { join_host "$1" 2 worker; }
