# shellcheck shell=bash
# A tenant goes to zero pods when it is idle, and its next client is only slower.

. "$REPO/e2e/backups.sh"

prepare() {
  needs_node "it reaches the gateway by name"
  load_control_plane_images "$KUBE_VERSION"
}

clean_up() { remove_gateway; }

stage() { field "controlplane/$1" .status.sleep.stage; }

await_asleep() {
  eventually prints 'Asleep: *' readiness "controlplane/$1"
  eventually prints '' host get pods -o name
}

wakes() { host get events --field-selector "reason=Woken,involvedObject.name=demo" -o name | wc -l; }

# curl, as it waits longer for a handshake than kubectl does.
read_note() {
  admin demo --fail --max-time 100 "$@" "https://$HOST:$GATEWAY_PORT/api/v1/namespaces/default/configmaps/kept"
}

expiry() { field controlplane/demo .status.certificatesExpireAt; }

differs() { [[ $("${@:2}") != "$1" ]]; }

scenario() {
  install_chart_with_gateway
  restricted_namespace "$NAMESPACE"
  HOST=demo.$NAMESPACE.$DOMAIN
  resolve_to_node "$HOST"
  idle
  crowd
  falling_asleep
  in_its_sleep
  by_hand
}

idle() {
  step "probed every 15 s, and used by nobody, it falls to zero pods"
  control_plane demo "version: $KUBE_VERSION, expose: {type: SharedGateway}, sleep: {idleAfter: 20s}, backup: {enabled: false}"
  await_up_to_date demo
  expect '' platform get leases -l matryoshka.onmetal.de/gateway -o name
  outside demo create configmap kept --from-literal word=still-here >/dev/null
  await_asleep demo
  expect '*Asleep*' matryoshka list
  quietly matryoshka status demo
  quietly matryoshka doctor demo
  kill_operator
  expect Asleep stage demo

  step "one kubectl wakes it, and finds the data"
  expect '*still-here*' outside demo get --raw /api/v1/namespaces/default/configmaps/kept
  await_up_to_date demo
  expect 1 wakes

  step "a quiet watch keeps it awake"
  outside demo get --raw '/api/v1/namespaces/default/secrets?watch&timeoutSeconds=45' &
  while kill -0 $! 2>/dev/null; do expect '' stage demo; sleep 1; done
  wait $!
  await_asleep demo
}

crowd() {
  step "50 requests at once cause one wake"
  local clients=() each
  read_note --version >/dev/null
  for each in {1..50}; do
    read_note --output "$WORK/answer-$each" &
    clients+=($!)
  done
  for each in "${clients[@]}"; do wait "$each"; done
  expect 50 grep -c still-here <(cat "$WORK"/answer-*)
  await_up_to_date demo
  expect 2 wakes
}

falling_asleep() {
  local moment
  for moment in Holding Stopping; do
    step "a request that arrives in the stage $moment is served"
    matryoshka sleep demo --wait=false >/dev/null
    POLL=0.05 wait_for "$PATIENCE" prints "*\"stage\": \"$moment\"*" field configmap/demo-record .data.record\\.json
    expect '*still-here*' read_note
    await_up_to_date demo
  done
}

in_its_sleep() {
  step "in its sleep it is backed up once, with etcd alone"
  quietly matryoshka backup demo
  expect '*demo is asleep.' matryoshka sleep demo
  expect '*lacks what was written*' condition BackedUp controlplane/demo
  local before expires
  before=$(wakes)
  quietly matryoshka backup demo
  eventually prints '*has all its data' condition BackedUp controlplane/demo
  await_asleep demo
  expect "$before" wakes

  step "a lost certificate is issued anew, and it sleeps on"
  expires=$(secret_file demo-apiserver tls.crt)
  host delete secret demo-apiserver demo-etcd-member >/dev/null
  eventually host get secret demo-apiserver demo-etcd-member
  differs "$expires" secret_file demo-apiserver tls.crt
  expect Asleep stage demo

  step "a change of the spec wakes it, and leaves of five minutes are then renewed in its sleep"
  patch controlplane/demo 'spec: {pki: {leafDuration: 5m}}'
  await_up_to_date demo
  await_asleep demo
  before=$(wakes) expires=$(expiry)
  eventually differs "$expires" expiry
  expect "$before" wakes
  expect '' host get pods -o name
  rm "$WORK"/demo-*
  expect '*still-here*' read_note
}

# A Node whose kubelet is played by a patch.
ready_node() {
  within demo create -f - <<<'{apiVersion: v1, kind: Node, metadata: {name: live}}' >/dev/null
  within demo patch node live --subresource status --patch '{"status": {"conditions": [{"type": "Ready", "status": "True"}]}}' >/dev/null
}

by_hand() {
  step "three members sleep by hand, and a live node needs --until-woken"
  patch controlplane/demo 'spec: {pki: null, sleep: null, etcd: {managed: {replicas: 3}}}'
  await_up_to_date demo
  ready_node
  eventually prints 'TunnelDown: *' condition UpToDate controlplane/demo
  expect_failure '*Node "live" is Ready*--until-woken*' matryoshka sleep demo
  expect '*demo is asleep.' matryoshka sleep demo --until-woken
  await_asleep demo
  ! read_note 2>/dev/null || die "a client was served"
  expect_failure '*matryoshka wake demo*' within demo get configmap kept
  expect Asleep stage demo
  expect '*demo is ready.' matryoshka wake demo
  within demo delete node live >/dev/null

  step "without the gateway, connect wakes it"
  patch controlplane/demo 'spec: {expose: {type: ClusterIP}}'
  await_up_to_date demo
  expect '*demo is asleep.' matryoshka sleep demo
  await_asleep demo
  expect '*configmap/kept' within demo get configmap kept -o name

  step "one that is deleted in its sleep, and made anew, starts"
  await_up_to_date demo
  expect '*demo is asleep.' matryoshka sleep demo --until-woken
  quietly matryoshka delete demo
  control_plane demo "version: $KUBE_VERSION, etcd: {managed: {replicas: 3}}"
  await_ready controlplane/demo
  expect '*configmap/kept' within demo get configmap kept -o name
}
