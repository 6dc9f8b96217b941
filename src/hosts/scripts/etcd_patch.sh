# Upgrades this host's etcd member to a later patch version, and rolls back if the member then isn't ready.

MANIFEST=/etc/kubernetes/manifests/etcd.yaml

member_is_ready() {
  [[ $(kubectl --kubeconfig /etc/kubernetes/admin.conf --server "$server" --request-timeout 5s -n kube-system get pod "etcd-$node" \
    -o 'jsonpath={.spec.containers[0].image} {.status.containerStatuses[0].ready}') == *":$tag true" ]]
}

# The kubelet ignores files whose names start with a dot, so it never sees a partly written manifest.
set_tag() {
  sed -E "s/^( *image: .*):[^:]+\$/\1:$1/" $MANIFEST | install -m 600 /dev/stdin "${MANIFEST%/*}/.etcd.yaml"
  mv "${MANIFEST%/*}/.etcd.yaml" $MANIFEST
}

step() {
  local present deadline
  present=$(sed -nE 's/^ *image: .*:([^:]+)$/\1/p' $MANIFEST)
  [[ ${present%.*} == "${tag%.*}" ]] && printf '%s\n' "$present" "$tag" | sort -VC || return 0
  if [[ $present != "$tag" ]]; then
    # Each attempt takes the member down, so a failed upgrade is retried only after six hours.
    [[ -z $(find "$STATE/etcd-refused" -mmin -360 2>/dev/null) ]] || fail "$(<"$STATE/etcd-refused")"
    printf %s "$configuration" >"$STATE/etcd-patch.yaml"
    kubeadm config images pull --config "$STATE/etcd-patch.yaml" ||
      fail "nothing was changed. The registry needs etcd:$tag, or set the Cluster's kubeadm.ClusterConfiguration.etcd.local.imageTag"
    set_tag "$tag"
  fi
  deadline=$((SECONDS + 300))
  until member_is_ready 2>/dev/null; do
    if ((SECONDS >= deadline)); then
      set_tag "$present"
      echo "etcd $tag wasn't ready in 5 minutes, so it was rolled back to $present" >"$STATE/etcd-refused"
      fail "$(<"$STATE/etcd-refused")"
    fi
    sleep 2
  done
}
