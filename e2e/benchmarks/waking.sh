# shellcheck shell=bash
# A wake against a first start, both through the gateway, and then 25 tenants on the one node.

. "$REPO/e2e/backups.sh"
. "$REPO/e2e/benchmarks/measuring.sh"
TENANTS=25 ROUNDS=5

prepare() { load_control_plane_images "$KUBE_VERSION"; }

clean_up() { remove_gateway; }

ask() { admin "$1" --fail --max-time 120 "https://$1.$NAMESPACE.$DOMAIN:$GATEWAY_PORT/api/v1/namespaces/default" >/dev/null; }

create() {
  resolve_to_node "$1.$NAMESPACE.$DOMAIN"
  control_plane "$1" "version: $KUBE_VERSION, expose: {type: SharedGateway}, sleep: {idleAfter: $2}, backup: {enabled: false}"
}

await_condition() { host wait --for "condition=$1" "${@:2}" --timeout 10m >/dev/null; }

put_to_sleep() {
  await_condition UpToDate "controlplane/$1"
  quietly matryoshka sleep "$1"
  eventually prints '' host get pods -o name
  sleep $SETTLE
}

race() {
  STARTED=$(milliseconds)
  create "$1" 1h
  host wait --for create "secret/$1-admin" --timeout 2m >/dev/null
  wait_for 120 ask "$1"
  note baseline-answer
  await_condition Ready "controlplane/$1"
  note baseline-ready
  put_to_sleep "$1"

  STARTED=$(milliseconds)
  ask "$1"
  note ours-answer
  await_condition Ready "controlplane/$1"
  note ours-ready
  put_to_sleep "$1"
}

asleep() { host get controlplanes -o 'jsonpath={.items[*].status.sleep.stage}' | tr ' ' '\n' | grep -c Asleep; }

# In fours, as the node has room for the requests of six.
fill_the_node() {
  local each clients=()
  for each in $(seq $((ROUNDS + 1)) $TENANTS); do
    create "t$each" 10s
    (((each - ROUNDS) % 4 != 0)) || eventually prints "$each" asleep
  done
  eventually prints '' host get pods -o name
  step "$(asleep) tenants sleep, with no pod"
  for each in 1 2 3; do
    ask "t$each" &
    clients+=($!)
  done
  for each in "${clients[@]}"; do wait "$each"; done
  await_condition Ready controlplane/t{1,2,3}
  ask t$TENANTS
  step "three of them are Ready at once, and the last one answers beside them"
}

scenario() {
  install_chart_with_gateway
  restricted_namespace "$NAMESPACE"
  local round HAS_MISSED=false
  for round in $(seq $ROUNDS); do
    race "t$round"
    step "round $round, in ms: $(latest {baseline,ours}-{answer,ready})"
  done
  compare 'A wake, to the first answer' answer 1.1
  compare 'A wake, to Ready' ready 1.1
  fill_the_node
  ! $HAS_MISSED
}
