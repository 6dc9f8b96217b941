# Gives a control-plane host new certificates and the spec's settings, and rolls back if its pods then don't start.

KUBERNETES=/etc/kubernetes

phase() { kubeadm init phase "$@" --config "$STATE/kubeadm.yaml"; }

# Runs kubectl against this host's own API server.
in_cluster() { kubectl --kubeconfig $KUBERNETES/admin.conf --server "$server" --request-timeout 5s -n kube-system "$@"; }

# The revision annotation distinguishes the new pods from the old ones.
pods_are_ready() {
  local part
  for part in kube-apiserver kube-controller-manager kube-scheduler; do
    [[ $(in_cluster get pod "$part-$node" \
      -o 'jsonpath={.metadata.annotations.matryoshka\.onmetal\.de/revision} {.status.containerStatuses[0].ready}') == "$revision true" ]] || return
  done
  in_cluster get --raw /readyz >/dev/null
}

restore() { cp -a "$STATE"/working/. $KUBERNETES/ && rm -rf "$STATE/working"; }

# last_error PATTERN: prints the last log line that starts with PATTERN, from pods created since the change.
last_error() {
  find /var/log/pods/kube-system_{etcd,kube-apiserver,kube-controller-manager,kube-scheduler}-"$node"_* -maxdepth 0 \
    -newer "$STATE/kubeadm.yaml" -exec grep -rahE "^[^ ]+ stderr F ($1)" {} + 2>/dev/null | tail -n 1 | cut -d' ' -f4- || true
}

roll_back() {
  local reason
  reason=$(last_error 'Error:|flag provided|invalid |E.*command failed')
  restore
  printf '%s\n%s\n' "$digest" "the new settings didn't start, so the old ones are back. $reason" >"$STATE/refused"
  fail "$(tail -n 1 "$STATE/refused")"
}

step() {
  # Each attempt takes the API server down, so settings that failed are retried only after six hours.
  find "$STATE/refused" -mmin +360 -delete 2>/dev/null || true
  [[ $(head -n 1 "$STATE/refused" 2>/dev/null) != "$digest" ]] || fail "$(tail -n 1 "$STATE/refused")"
  if [[ ! -d $STATE/working ]]; then
    rm -rf "$STATE/copy" && cp -a $KUBERNETES "$STATE/copy" && mv "$STATE/copy" "$STATE/working"
  fi
  put_files
  printf '%s' "$configuration" >"$STATE/kubeadm.yaml"
  rm -f $KUBERNETES/pki/{apiserver,apiserver-kubelet-client,front-proxy-client}.{crt,key}
  [[ -z $etcd_revision ]] || rm -f $KUBERNETES/pki/{apiserver-etcd-client,etcd/{server,peer,healthcheck-client}}.{crt,key}
  phase certs all >/dev/null || { restore && exit 1; }
  for client in admin super-admin controller-manager scheduler; do
    [[ ! -e $KUBERNETES/$client.conf ]] || kubeadm certs renew $client.conf --config "$STATE/kubeadm.yaml" >/dev/null
  done
  phase control-plane all >/dev/null
  # etcd reloads its certificates by itself, so it is restarted only when its settings change.
  [[ -e $STATE/etcd-revision ]] || echo "$etcd_revision" >"$STATE/etcd-revision"
  [[ $(<"$STATE/etcd-revision") == "$etcd_revision" ]] || phase etcd local >/dev/null

  # The kubelet can take over two minutes to report healthy pods. An invalid flag is rolled back without waiting.
  local deadline=$((SECONDS + 300))
  until pods_are_ready 2>/dev/null; do
    ((SECONDS < deadline)) && [[ -z $(last_error 'Error: (unknown flag|invalid argument)|flag provided') ]] || roll_back
    sleep 2
  done
  echo "$etcd_revision" >"$STATE/etcd-revision"
  rm -rf "$STATE/working" "$STATE/refused"
  phase upload-config all >/dev/null
  [[ -z $has_proxy ]] || update_proxy
}

# kube-proxy reads its configuration only at startup.
update_proxy() {
  local before
  before=$(in_cluster get configmap kube-proxy --ignore-not-found -o 'jsonpath={.data}')
  phase addon kube-proxy >/dev/null
  [[ $(in_cluster get configmap kube-proxy -o 'jsonpath={.data}') == "$before" ]] || in_cluster rollout restart daemonset/kube-proxy
}
