# Gives a control-plane host new certificates and the settings of the spec. If its pods then don't start, it goes back.

KUBERNETES=/etc/kubernetes

phase() { kubeadm init phase "$@" --config "$STATE/kubeadm.yaml"; }

# Through this host's own API server.
in_cluster() { kubectl --kubeconfig $KUBERNETES/admin.conf --server "$server" --request-timeout 5s -n kube-system "$@"; }

# The annotation tells the new pods from the old.
pods_are_ready() {
  local part
  for part in kube-apiserver kube-controller-manager kube-scheduler; do
    [[ $(in_cluster get pod "$part-$node" \
      -o 'jsonpath={.metadata.annotations.matryoshka\.onmetal\.de/revision} {.status.containerStatuses[0].ready}') == "$revision true" ]] || return
  done
  in_cluster get --raw /readyz >/dev/null
}

restore() { cp -a "$STATE"/working/. $KUBERNETES/ && rm -rf "$STATE/working"; }

# last_words PATTERN: the last line that starts so, in the logs of pods made since the change.
last_words() {
  find /var/log/pods/kube-system_{etcd,kube-apiserver,kube-controller-manager,kube-scheduler}-"$node"_* -maxdepth 0 \
    -newer "$STATE/kubeadm.yaml" -exec grep -rahE "^[^ ]+ stderr F ($1)" {} + 2>/dev/null | tail -n 1 | cut -d' ' -f4- || true
}

go_back() {
  local said
  said=$(last_words 'Error:|flag provided|invalid |E.*command failed')
  restore
  printf '%s\n%s\n' "$digest" "the new settings didn't start, so the old ones are back. $said" >"$STATE/refused"
  fail "$(tail -n 1 "$STATE/refused")"
}

step() {
  # Each new try takes the API server down again, so there are few.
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
  # etcd reloads its certificates, so only other settings restart it.
  [[ -e $STATE/etcd-revision ]] || echo "$etcd_revision" >"$STATE/etcd-revision"
  [[ $(<"$STATE/etcd-revision") == "$etcd_revision" ]] || phase etcd local >/dev/null

  # The kubelet can take over two minutes to report healthy pods. A refused flag needs no such wait.
  local deadline=$((SECONDS + 300))
  until pods_are_ready 2>/dev/null; do
    ((SECONDS < deadline)) && [[ -z $(last_words 'Error: (unknown flag|invalid argument)|flag provided') ]] || go_back
    sleep 2
  done
  echo "$etcd_revision" >"$STATE/etcd-revision"
  rm -rf "$STATE/working" "$STATE/refused"
  phase upload-config all >/dev/null
  [[ -z $has_proxy ]] || update_proxy
}

# Its pods read their settings only as they start.
update_proxy() {
  local before
  before=$(in_cluster get configmap kube-proxy --ignore-not-found -o 'jsonpath={.data}')
  phase addon kube-proxy >/dev/null
  [[ $(in_cluster get configmap kube-proxy -o 'jsonpath={.data}') == "$before" ]] || in_cluster rollout restart daemonset/kube-proxy
}
