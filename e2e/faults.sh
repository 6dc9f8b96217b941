# shellcheck shell=bash
# The faults of the scenario `chaos`, against the ControlPlane `demo`. Each sets CHOSEN to what it has hit.
# While an operation runs, DURING names it. A fault then doesn't wait for writes, and sets MISSED if it finds no target.

COMPONENTS=(kubeapiserver-demo kubecontrollermanager-demo-controller-manager kubescheduler-demo-scheduler)
LEAVES=(demo-{apiserver,admin,operator,signer,scheduler,controller-manager,kubelet-client,front-proxy-client,kubeconfig} demo-etcd-{client,member})
OWNED=(
  {kubecontrollermanager,deployment,kubeconfig}/demo-controller-manager {kubescheduler,deployment,kubeconfig}/demo-scheduler
  statefulset/demo-etcd kubeconfig/demo service/demo{,-etcd,-etcd-peers} configmap/demo-etcd-admission poddisruptionbudget/demo{,-etcd}
)
# Deleting one of these deletes all of etcd's pods, or all API servers.
VITAL=(etcd/demo-etcd {kubeapiserver,deployment}/demo)

# choose WORD...: into CHOSEN, as a subshell would not advance the seed.
choose() {
  local index=$((RANDOM % ($# ? $# : 1) + 1))
  CHOSEN=${!index:-}
}

# choose_pod SELECTOR: a running pod of the namespace. Fails if there is none.
choose_pod() {
  # shellcheck disable=SC2046 # a list of names
  choose $(host get pods -l "$1" -o json | jq -r '.items[]
    | select((.metadata.deletionTimestamp | not) and .status.containerStatuses[0].state.running).metadata.name')
  # shellcheck disable=SC2034 # the scenario reads it
  [[ $CHOSEN ]] || { MISSED=true; false; }
}

# choose_node [EXCEPT]
choose_node() {
  # shellcheck disable=SC2046 # a list of names
  choose $(kubectl get nodes -l '!node-role.kubernetes.io/control-plane' -o name | cut -d/ -f2 | grep -vxe "$FIRST_NODE" -e "${1:-}")
}

await_writes() { [[ $DURING ]] || eventually has_new_writes "$(count_writes)"; }

# kill_pod SELECTOR: the pod is then replaced, so that the kubelet's back-off doesn't grow over the campaign.
kill_pod() {
  choose_pod "$1" || return 0
  kill_container "$NAMESPACE" "pod/$CHOSEN" 2>/dev/null || [[ $DURING ]]
  host delete "pod/$CHOSEN" --now --ignore-not-found --wait=false >/dev/null
}

kill_member() { kill_pod matryoshka.onmetal.de/app=etcd-demo-etcd; }

kill_component() { choose "${COMPONENTS[@]}" && kill_pod "matryoshka.onmetal.de/app=$CHOSEN"; }

# Any pod that saves or loads data.
kill_job() { kill_pod "matryoshka.onmetal.de/app notin (etcd-demo-etcd,${COMPONENTS[0]},${COMPONENTS[1]},${COMPONENTS[2]})"; }

kill_the_operator() {
  CHOSEN=
  eventually prints true platform get pods -l "$OPERATOR" -o 'jsonpath={..ready}'
  kill_operator
}

kill_backup_store() { CHOSEN=; platform delete pods -l "$BACKUP_STORE" --now --wait=false >/dev/null; }

partition_member() {
  choose_pod matryoshka.onmetal.de/app=etcd-demo-etcd || return 0
  local tables side network
  # The descriptor keeps the pod's network namespace, even if an operation replaces the pod meanwhile.
  { exec {network}<"/proc/$(pgrep -n -f -- "^/usr/local/bin/etcd .*--name=$CHOSEN ")/ns/net"; } 2>/dev/null || return 0
  local in_pod=(nsenter "--net=/proc/self/fd/$network")
  for tables in iptables ip6tables; do
    for side in INPUT OUTPUT; do "${in_pod[@]}" $tables -A $side -p tcp -m multiport --ports 2379,2380 -j DROP; done
  done
  eventually prints '!(true)' host get "pod/$CHOSEN" --ignore-not-found -o 'jsonpath={.status.containerStatuses[0].ready}'
  await_writes
  for tables in iptables ip6tables; do "${in_pod[@]}" $tables -F; done
  exec {network}<&-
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
  uid=$(host get "$CHOSEN" --ignore-not-found -o 'jsonpath={.metadata.uid}')
  host delete "$CHOSEN" --ignore-not-found --wait=false >/dev/null
  [[ $DURING ]] || eventually prints "!($uid)" field "$CHOSEN" .metadata.uid
}

# An API server learns of custom resources only 30 s after it has started. Until then, its plugin
# OwnerReferencesPermissionEnforcement refuses every object whose owner is a custom resource, so no operator could recreate a Service.
accepts_owned_objects() {
  host create --dry-run=server --as system:serviceaccount:matryoshka-system:matryoshka -f - <<<"{apiVersion: v1, kind: ConfigMap, metadata: {name: owned,
    ownerReferences: [{apiVersion: matryoshka.onmetal.de/v1alpha1, kind: ControlPlane, name: demo, uid: any, blockOwnerDeletion: true}]}}"
}

delete_owned() {
  choose "${OWNED[@]}"
  [[ $DURING || $CHOSEN != service/* ]] || eventually accepts_owned_objects
  delete_chosen
}

delete_vital() { choose "${VITAL[@]}" && delete_chosen; }

delete_leaf() { choose "${LEAVES[@]/#/secret/}" && delete_chosen; }

readiness_of_node() { kubectl get node "$1" -o 'jsonpath={.status.conditions[?(@.type=="Ready")].status}'; }

# The node stays cut off until the host cluster has noticed.
cut_off_node() {
  choose_node
  node_disconnect "$CHOSEN"
  eventually prints Unknown readiness_of_node "$CHOSEN"
  await_writes
  node_connect "$CHOSEN"
  eventually prints True readiness_of_node "$CHOSEN"
}

# start_node NODE: returns once its kubelet has reported its pods again.
start_node() {
  local lease=(kubectl --namespace kube-node-lease get lease "$1" --ignore-not-found -o 'jsonpath={.spec.renewTime}') before
  before=$("${lease[@]}")
  quietly node_start "$1"
  eventually prints "!($before|)" "${lease[@]}"
  eventually prints True readiness_of_node "$1"
}

restart_node() {
  choose_node
  node_kill "$CHOSEN"
  await_writes
  start_node "$CHOSEN"
}

# The node dies for good, and a new one with empty volumes takes its name. The backup store's only volume is spared.
replace_node() {
  local claim
  choose_node "$(platform get pods -l "$BACKUP_STORE" -o 'jsonpath={.items[0].spec.nodeName}')"
  node_kill "$CHOSEN"
  await_writes
  kubectl delete node "$CHOSEN" >/dev/null
  for claim in $(host get pvc -o json | jq -r --arg node "$CHOSEN." '.items[] | select(.spec.volumeName // "" | startswith($node)).metadata.name'); do
    find "$(in_sandbox node_directory "$CHOSEN")/lib/volumes/$(field "pvc/$claim" .spec.volumeName)" -mindepth 1 -delete
  done
  start_node "$CHOSEN"
}
