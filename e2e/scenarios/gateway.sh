# shellcheck shell=bash
# Two tenants behind one address: they keep apart, bad clients harm neither, and the gateway needs no operator.

prepare() {
  needs_node "it runs agents on the node"
  load_control_plane_images "$KUBE_VERSION"
}

clean_up() {
  kubectl delete --ignore-not-found controlplaneclass/gateway >/dev/null 2>&1 || true
  remove_gateway
}

scenario() {
  install_chart_with_gateway
  restricted_namespace "$NAMESPACE"
  ONE=one.$NAMESPACE.$DOMAIN TWO=api.two.test
  resolve_to_node "$ONE" "$TWO" unknown.test
  control_plane two "version: $KUBE_VERSION, expose: {type: SharedGateway, host: $TWO}"
  eventually prints "InvalidSpec: spec.expose.host: $TWO is in no domain *" readiness controlplane/two
  kubectl create -f - >/dev/null <<<"{apiVersion: matryoshka.onmetal.de/v1alpha1, kind: ControlPlaneClass, metadata: {name: gateway},
    spec: {default: true, namespaces: [$NAMESPACE], gatewayDomains: [two.test], defaults: {etcd: {managed: {version: $ETCD_VERSION}}}}}"
  expect "*one is ready at https://$ONE:$GATEWAY_PORT*" matryoshka create one --version "$KUBE_VERSION" --expose SharedGateway
  await_up_to_date two
  expect '*✓ gateway*' matryoshka doctor

  clients
  agents
  bad_clients
  step "a later claim doesn't take a hostname"
  patch controlplane/one "spec: {expose: {host: $TWO}}"
  eventually prints "HostTaken: spec.expose.host: $TWO *" readiness controlplane/one
  host annotate service one --overwrite "matryoshka.onmetal.de/hosts=$ONE,$TWO" >/dev/null
  both_are_served
  without_the_operator
}

both_are_served() {
  expect configmap/one outside one get configmap one -o name
  expect configmap/two outside two get configmap two -o name
}

# ask HOST CURL_ARGUMENT...: the status, or why there is none.
ask() { curl --silent --show-error --insecure --output /dev/null --write-out '%{http_code}' "${@:2}" "https://$1:$GATEWAY_PORT/api"; }

clients() {
  step "each name leads to its own tenant, and one's client gets nothing from the other"
  local name key
  for name in one two; do
    outside $name create configmap $name >/dev/null
    mkdir "$WORK/$name"
    for key in ca.crt tls.crt tls.key; do secret_file $name-admin $key >"$WORK/$name/$key"; done
    outside $name -n kube-system create token matryoshka-agent >"$WORK/$name/token"
  done
  both_are_served
  expect 200 ask "$ONE" --cert "$WORK/one/tls.crt" --key "$WORK/one/tls.key"
  expect 401 ask "$TWO" --cert "$WORK/one/tls.crt" --key "$WORK/one/tls.key"
  # The name in the handshake decides, and not the one in the request.
  expect 401 ask "$TWO" --cert "$WORK/one/tls.crt" --key "$WORK/one/tls.key" --header "Host: $ONE"
  expect 401 ask "$TWO" --oauth2-bearer "$(cat "$WORK/one/token")"
}

# agent HOST CREDENTIALS: its log goes to CREDENTIALS/log.
agent() { exec "$CLI" helper agent --tunnel --server "$1:$GATEWAY_PORT" --credentials "$WORK/$2" 2>"$WORK/$2/log"; }

sidecar_log() { host logs "deployment/$1" -c matryoshka-sidecar; }

agents() {
  step "one's agent gets no tunnel to the other"
  agent "$TWO" one &
  eventually grep 'invalid peer certificate' "$WORK/one/log"
  kill $!
  mkdir "$WORK/trusting"
  cp "$WORK/two/ca.crt" "$WORK/one/token" "$WORK/trusting"
  agent "$TWO" trusting &
  eventually prints "*refused an agent*not that of this tenant's agent*" sidecar_log two
  kill $!
  ! sidecar_log two | grep 'an agent connected' || die "two took one's agent"
  agent "$TWO" two &
  eventually prints '*an agent connected*' sidecar_log two
  kill $!
  ! sidecar_log one | grep 'an agent connected' || die "one took two's agent"
}

# outcomes OUTCOME: summed over the replicas.
outcomes() {
  local address
  for address in $(platform get pods -l "$GATEWAY" -o 'jsonpath={..podIP}'); do curl --silent "http://$address:8080/metrics"; done |
    awk -v series="outcome=\"$1\"" 'index($0, series) {sum += $NF} END {print sum + 0}'
}

bad_clients() {
  step "an unknown name, no name and garbage are refused"
  expect_failure '*unrecognized name*' ask unknown.test
  expect_failure '*unrecognized name*' ask "$NODE_IP"
  expect_failure 000 curl --silent --write-out '%{http_code}' "http://$ONE:$GATEWAY_PORT"
  expect '2 1' echo "$(outcomes unknown_name) $(outcomes not_tls)"

  step "a thousand half-open handshakes time out, while both tenants are served"
  local connection connections=()
  ulimit -n 2048
  for _ in {1..1000}; do
    exec {connection}<>"/dev/tcp/$NODE_IP/$GATEWAY_PORT"
    printf '\x16\x03\x01\x02\x00\x01' >&"$connection"
    connections+=("$connection")
  done
  both_are_served
  (($(outcomes timed_out) < 1000)) || die "they had all timed out before the tenants were asked"
  eventually prints 1000 outcomes timed_out
  for connection in "${connections[@]}"; do
    timeout 5 cat <&"$connection" || die "a connection that timed out is still open"
    exec {connection}>&-
  done
}

without_the_operator() {
  step "with the chart uninstalled, the gateway restarts and no request fails"
  remove_chart
  while [[ ! -e $WORK/enough ]]; do
    ask "$ONE" --max-time 10 --cert "$WORK/one/tls.crt" --key "$WORK/one/tls.key" || true
    echo
  done >"$WORK/answers" 2>&1 &
  local old
  old=$(platform get pods -l "$GATEWAY" -o name)
  platform rollout restart deployment/matryoshka-gateway >/dev/null
  # shellcheck disable=SC2086 # a list of words
  platform wait --for delete $old --timeout "${PATIENCE}s" >/dev/null
  touch "$WORK/enough"
  wait $!
  expect 200 sort -u "$WORK/answers"
  step "  all $(grep -c . "$WORK/answers") requests succeeded"
  both_are_served
  step "the chart takes its gateway back"
  install_chart_with_gateway
  both_are_served
}
