# shellcheck shell=bash
# A seeded campaign of faults against a tenant with three members and two API servers, while a client writes.

. "$REPO/e2e/backups.sh"
FAULTS=100 SEED=7
COMPONENTS=(kubeapiserver-demo kubecontrollermanager-demo-controller-manager kubescheduler-demo-scheduler)
LEAVES=(demo-{apiserver,admin,operator,signer,scheduler,controller-manager,kubelet-client,front-proxy-client,kubeconfig} demo-etcd-{client,member})
OWNED=(
  {kubecontrollermanager,deployment,kubeconfig}/demo-controller-manager {kubescheduler,deployment,kubeconfig}/demo-scheduler
  kubeconfig/demo service/demo{,-etcd,-etcd-peers} configmap/demo-etcd-admission poddisruptionbudget/demo{,-etcd}
)
# Without one of these there is for a while no quorum or no API server, so the pause isn't held against it.
VITAL=({etcd,statefulset}/demo-etcd {kubeapiserver,deployment}/demo)

prepare() { prepare_backups; }

# choose WORD...: into CHOSEN, as a subshell would not advance the seed.
choose() {
  local index=$((RANDOM % $# + 1))
  CHOSEN=${!index}
}

# choose_pod APP
choose_pod() {
  # shellcheck disable=SC2046 # a list of names
  choose $(pods "$1" 'select(.metadata.deletionTimestamp | not).metadata.name')
}

# The pod is then replaced, so that the kubelet's back-off doesn't grow over the campaign.
kill_pod() {
  kill_container "$NAMESPACE" "pod/$CHOSEN"
  host delete "pod/$CHOSEN" --now >/dev/null
}

kill_member() { choose_pod etcd-demo-etcd && kill_pod; }

kill_component() { choose "${COMPONENTS[@]}" && choose_pod "$CHOSEN" && kill_pod; }

kill_the_operator() { CHOSEN=; kill_operator; }

partition_member() {
  choose_pod etcd-demo-etcd
  local rules=(nsenter --net --target "$(pgrep -f -- "--name=$CHOSEN ")" iptables) side
  for side in INPUT OUTPUT; do "${rules[@]}" -A $side -p tcp -m multiport --ports 2379,2380 -j DROP; done
  eventually prints false field "pod/$CHOSEN" '.status.containerStatuses[0].ready'
  eventually has_new_writes "$(count_writes)"
  "${rules[@]}" -F
}

# The node starts it again.
restart_host_api() {
  local process
  CHOSEN=
  process=$(pgrep -f '^kube-apiserver .*--etcd-servers=https?://127.0.0.1:2379')
  kill -KILL "$process"
  eventually test ! -e "/proc/$process"
  eventually kubectl get --raw /readyz
}

delete_chosen() {
  local uid
  uid=$(field "$CHOSEN" .metadata.uid)
  host delete "$CHOSEN" --wait=false >/dev/null
  eventually prints "!($uid)" field "$CHOSEN" .metadata.uid
}

delete_owned() { choose "${OWNED[@]}" && delete_chosen; }

delete_vital() { choose "${VITAL[@]}" && delete_chosen; }

delete_leaf() { choose "${LEAVES[@]/#/secret/}" && delete_chosen; }

# Five a second, each with a deadline and a connection of its own. A line is the time and the name.
write() {
  local number=0
  while true; do
    number=$((number + 1))
    { admin demo --fail --max-time 3 --output /dev/null --json "{\"metadata\": {\"name\": \"written-$number\"}}" \
      "https://$NODE_IP:30443/api/v1/namespaces/default/configmaps" 2>/dev/null && echo "$EPOCHREALTIME written-$number"; } &
    sleep 0.2
  done >>"$WORK/writes"
}

count_writes() { wc -l <"$WORK/writes"; }

has_new_writes() { (($(count_writes) > $1 + 5)); }

is_whole() {
  prints 'true true true' pods etcd-demo-etcd '.status.containerStatuses[0].ready' &&
    prints '2 2 2' host get deployments -o 'jsonpath={.items[*].status.readyReplicas}' &&
    prints 'Ready: 3 of 3*' readiness etcd/demo-etcd && prints 'UpToDate: *' condition UpToDate controlplane/demo
}

# pause_since TIME: the longest time without a write.
pause_since() {
  sort -n "$WORK/writes" | awk -v since="$1" '$1 > since && last && $1 - last > most {most = $1 - last} {last = $1} END {printf "%.1f", most}'
}

scenario() {
  shopt -s extglob
  install_chart
  restricted_namespace "$NAMESPACE"
  control_plane demo "version: $KUBE_VERSION, replicas: 2, etcd: {managed: {replicas: 3}}, $NODE_PORT"
  eventually is_whole
  local keys number fault started writer
  keys=$(root_keys demo)
  admin demo "https://$NODE_IP:30443/readyz" >/dev/null
  : >"$WORK/writes"
  write &
  writer=$!
  RANDOM=$SEED
  for ((number = 1; number <= FAULTS; number++)); do
    choose kill_member{,,} kill_component{,,} kill_the_operator partition_member{,} restart_host_api delete_owned{,,} delete_leaf{,,} delete_vital
    fault=$CHOSEN started=$EPOCHREALTIME
    "$fault"
    eventually is_whole
    eventually has_new_writes "$(count_writes)"
    echo "$fault $(pause_since "$started") $((${EPOCHREALTIME%.*} - ${started%.*}))" >>"$WORK/faults"
    step "$number: $(tail -1 "$WORK/faults" | awk -v chosen="$CHOSEN" '{print $1, chosen ": paused " $2 " s, whole after " $3 " s"}')"
  done
  kill $writer

  awk '{count[$1]++; if ($2 > pause[$1]) pause[$1] = $2; if ($3 > whole[$1]) whole[$1] = $3}
    END {for (each in count) printf "%-18s %3d times; longest pause %4.1f s; whole within %3d s\n", each, count[each], pause[each], whole[each]}' "$WORK/faults" | sort
  cut -d' ' -f2 "$WORK/writes" | sort >"$WORK/acknowledged"
  expect '' comm -23 "$WORK/acknowledged" <(within demo get configmaps --no-headers | cut -d' ' -f1 | sort)
  step "all $(count_writes) acknowledged writes are there"
  expect "$keys" root_keys demo
  # shellcheck disable=SC2016 # for awk
  expect '' awk '$1 != "delete_vital" && $2 > 15' "$WORK/faults"
}
