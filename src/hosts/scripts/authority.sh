# Switches a node that kubeadm joined to its cluster's new CA. The kubelet restarts, and its pods keep running.

CERTIFICATE=/var/lib/kubelet/pki/kubelet-client-current.pem
BOOTSTRAP=/etc/kubernetes/bootstrap-kubelet.conf
TRUSTED=/etc/kubernetes/pki/ca.crt

# call_api PATH CONTENT_TYPE CURL_ARGUMENT...: sends a request as the node, and verifies the server with the new CA.
call_api() {
  curl --silent --show-error --fail --globoff --max-time 10 --retry 3 --cacert "$TRUSTED.next" --cert $CERTIFICATE \
    --header "Content-Type: application/$2" "${@:3}" --url "$server$1"
}

# A kubelet without a certificate falls back to the bootstrap kubeconfig, and immediately requests a new certificate.
renew() {
  local old
  old=$(base64 -w0 $CERTIFICATE)
  install -m 600 /dev/stdin $BOOTSTRAP <<END
apiVersion: v1
kind: Config
current-context: node
contexts: [{name: node, context: {cluster: node, user: node}}]
clusters: [{name: node, cluster: {server: "$server", certificate-authority-data: $(base64 -w0 "$TRUSTED.next")}}]
users: [{name: node, user: {client-certificate-data: $old, client-key-data: $old}}]
END
  cp "$TRUSTED.next" $TRUSTED
  rm $CERTIFICATE
  await_certificate
}

await_certificate() {
  systemctl restart kubelet
  for _ in {1..120}; do [[ -e $CERTIFICATE ]] || sleep 0.5; done
  [[ -e $CERTIFICATE ]] || fail "the kubelet has no new certificate yet; see journalctl -u kubelet, and run this again"
  rm $BOOTSTRAP
}

step() {
  local server node
  # Finish an earlier run that was interrupted.
  [[ -e $CERTIFICATE || ! -e $BOOTSTRAP ]] || await_certificate
  [[ -e $CERTIFICATE ]] || fail "there is no $CERTIFICATE. This script needs a node that kubeadm joined, whose kubelet rotates its certificate"
  server=$(sed -n 's/^ *server: *//p' /etc/kubernetes/kubelet.conf)
  printf %s "$new_authority" >"$TRUSTED.next"
  node=$(call_api /apis/authentication.k8s.io/v1/selfsubjectreviews json --data '{}' | sed -n 's/.*"username": *"system:node:\([^"]*\)".*/\1/p')
  [[ $node ]] || fail "$server doesn't recognise this host as a node of the cluster"
  if [[ -e $BOOTSTRAP || $(<$TRUSTED) != "$(<"$TRUSTED.next")" ]]; then renew; fi
  call_api "/api/v1/nodes/$node" merge-patch+json --request PATCH --data "$mark" >/dev/null
  rm "$TRUSTED.next"
  echo "Node $node has the new CA"
}
