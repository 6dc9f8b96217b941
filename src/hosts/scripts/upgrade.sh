# The first control-plane host upgrades the cluster. Every other host upgrades itself.

is_first() {
  [[ -e /etc/kubernetes/manifests/kube-apiserver.yaml ]] || return
  local settings
  settings=$(kubectl --kubeconfig /etc/kubernetes/admin.conf -n kube-system get configmap kubeadm-config \
    -o 'jsonpath={.data.ClusterConfiguration}') || exit
  ! grep -qxF "kubernetesVersion: $version" <<<"$settings"
}

# Some versions of kubeadm look for the Node by the hostname.
# shellcheck disable=SC2016 # for the inner shell
as_node() { unshare --uts bash -c 'hostname "$0" || true; exec "$@"' "$node" "$@"; }

step() {
  has_joined && [[ -e $STATE/version && $(<"$STATE/version") != "$version" ]] || return 0
  rm -rf "$STATE/working"
  local command=(node)
  ! is_first || command=(apply "$version" --yes)
  as_node kubeadm upgrade "${command[@]}" ${ignored_checks:+"--ignore-preflight-errors=$ignored_checks"}
  echo "$version" >"$STATE/version"
}
