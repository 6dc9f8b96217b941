# shellcheck shell=bash
# A ControlPlane's etcd grows, breaks, fills up and shrinks while a client writes, and the operator is killed on the way.

ETCD=etcd/demo-etcd

prepare() {
  load_control_plane_images "$KUBE_VERSION"
  load_images "$CURL_IMAGE"
}

set_etcd() { patch controlplane/demo "spec: {etcd: {managed: {$1}}}"; }

await_members() { eventually prints "Ready: $1 of $1 members are healthy" readiness $ETCD; }

# member_id POD
member_id() { field $ETCD ".status.members[?(@.name=='$1')].id"; }

is_replaced() { [[ $(member_id "$1") != "$2" ]]; }

cluster_ids() { matryoshka etcdctl demo -- endpoint status --cluster -w json | jq -c 'map(.Status.header.cluster_id) | unique'; }

# under_load TITLE FUNCTION
under_load() {
  step "$1"
  start_writer demo 5
  "$2"
  expect_writes_resumed
}

scenario() {
  install_chart
  restricted_namespace "$NAMESPACE"
  quietly matryoshka create demo --version "$KUBE_VERSION"
  local cluster
  cluster=$(cluster_ids)

  under_load "1 to 3 members, with the third pod blocked for a while" grow
  under_load "the leader is killed" kill_leader
  under_load "a member's volume is wiped" wipe_volume
  under_load "a member's volume is deleted" delete_volume
  under_load "a changed flag restarts each member in turn" roll
  fill_and_free
  new_addresses
  under_load "3 members to 1" shrink
  [[ $(cluster_ids) == "$cluster" ]] || die "it is another cluster than at the start"
}

grow() {
  host create quota volumes --hard persistentvolumeclaims=2 >/dev/null
  set_etcd 'replicas: 3'
  eventually prints '?*' member_id demo-etcd-1
  kill_operator
  eventually prints 'QuotaExceeded: *' readiness $ETCD
  expect 2 field $ETCD .status.readyReplicas
  kill_operator
  host delete quota volumes >/dev/null
  await_members 3
}

kill_leader() {
  local leader id restarts
  leader=$(field $ETCD .status.leader)
  # A member that joined later has restarted already, while it waited to be admitted.
  id=$(member_id "$leader") restarts=$(field "pod/$leader" '.status.containerStatuses[0].restartCount')
  kill_container "$NAMESPACE" "pod/$leader"
  kill_operator
  eventually prints "$((restarts + 1)) true" field "pod/$leader" '.status.containerStatuses[0].restartCount} {.status.containerStatuses[0].ready'
  await_members 3
  expect "$id" member_id "$leader"
}

wipe_volume() {
  local member=demo-etcd-0 id
  id=$(member_id $member)
  restricted_pod wiper "$CURL_IMAGE" "{\"persistentVolumeClaim\": {\"claimName\": \"data-$member\"}}" rm -r /volume/data
  eventually prints Succeeded field pod/wiper .status.phase
  host delete pod wiper $member --now >/dev/null
  eventually is_replaced $member "$id"
  kill_operator
  await_members 3
}

delete_volume() {
  local member id
  member=$(field $ETCD .status.leader)
  id=$(member_id "$member")
  host delete "pvc/data-$member" "pod/$member" --wait=false >/dev/null
  eventually is_replaced "$member" "$id"
  await_members 3
}

roll() {
  set_etcd "extraArgs: ['--quota-backend-bytes=$((48 << 20))']"
  eventually prints '*true*' has_new_flag
  kill_operator
  eventually prints 'true true true' has_new_flag
  await_members 3
}

has_new_flag() { pods etcd-demo-etcd ".spec.containers[0].command | any(endswith(\"=$((48 << 20))\"))"; }

# add_ballast COUNT: of 900 kB each.
add_ballast() {
  jq -n --argjson count "$1" '("x" * 900000) as $text | range($count) | {apiVersion: "v1", kind: "ConfigMap",
    metadata: {generateName: "ballast-", labels: {ballast: "true"}}, data: {$text}}' | within demo create -f - 2>&1
}

# The first alarm may come from free pages alone, which the operator gives back by itself.
is_full() {
  fails_with '*database space exceeded*' add_ballast 10 && prints 'StoreFull: etcd: *delete*' readiness controlplane/demo
}

fill_and_free() {
  step "the store warns, fills up, and recovers once space is freed"
  add_ballast 38 >/dev/null
  eventually prints 'StoreNearlyFull: over 70%*' condition StoreNearlyFull controlplane/demo
  expect '*created' within demo create configmap before-it-is-full
  eventually is_full
  eventually within demo delete configmaps -l ballast --wait=false
  eventually within demo create configmap after-it-was-full
  await_members 3
  expect '' matryoshka etcdctl demo -- alarm list
  expect '*defragmenting demo-etcd-0*' host events --for $ETCD
  eventually prints '' condition StoreNearlyFull controlplane/demo
  await_ready controlplane/demo
}

new_addresses() {
  step "every member comes back at a new address"
  local addresses
  addresses=$(pods etcd-demo-etcd .status.podIP)
  host delete pods -l matryoshka.onmetal.de/app=etcd-demo-etcd --now >/dev/null
  eventually prints 'true true true' pods etcd-demo-etcd '.status.containerStatuses[0].ready'
  await_members 3
  expect 'false false false' pods etcd-demo-etcd ".status.podIP | IN(\"$addresses\" | splits(\" \"))"
  eventually within demo get configmap after-it-was-full
}

shrink() {
  set_etcd 'replicas: 1'
  eventually prints '' member_id demo-etcd-2
  kill_operator
  await_members 1
  eventually prints persistentvolumeclaim/data-demo-etcd-0 host get pvc -o name
}
