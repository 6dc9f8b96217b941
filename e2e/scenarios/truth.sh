# shellcheck shell=bash
# Breaks each part of a control plane, and expects its condition to turn false within the time in docs/conditions.md.
# Most of this is waiting, so four control planes are broken side by side, each in a namespace of its own.

. "$REPO/e2e/backups.sh"
. "$REPO/e2e/workers.sh"
LANES=(members components workers slow)
PART_SECONDS=90 CORRUPTION_SECONDS=780 ADDONS_SECONDS=660 FILES_SECONDS=150 STORE_SECONDS=420 LEASE_SECONDS=135
SERVER=kubeapiserver-demo MANAGER=kubecontrollermanager-demo-controller-manager SCHEDULER=kubescheduler-demo-scheduler

prepare() {
  prepare_workers
  load_control_plane_images "$KUBE_VERSION"
}

clean_up() {
  in_sandbox worker_down
  kubectl delete --ignore-not-found controlplaneclass/truth >/dev/null 2>&1 || true
  kubectl delete namespace "${LANES[@]/#/truth-}" --ignore-not-found --timeout "${PATIENCE}s" >/dev/null
}

tenant() { within demo "$@"; }

# turns_false SECONDS "CONDITION..." BREAK...: the conditions are true, and the command makes them all false in time.
turns_false() {
  local type deadline
  for type in $2; do quietly host wait controlplane/demo --for "condition=$type" --timeout "${PATIENCE}s"; done
  deadline=$((SECONDS + $1))
  "${@:3}"
  for type in $2; do
    host wait controlplane/demo --for "condition=$type=False" --timeout "$((deadline > SECONDS ? deadline - SECONDS : 0))s" >/dev/null ||
      die "$1 s after \"${*:3}\", $type says $(condition "$type" controlplane/demo)"
  done
  step "${*:3}: ${2// /, } false after $((SECONDS - deadline + $1)) s; $(condition "${2%% *}" controlplane/demo | cut -c-110)"
}

pod_of() { pods "$1" 'select(.metadata.deletionTimestamp | not).metadata.name'; }

# process_of POD [CONTAINER_INDEX]: the containers are in the order of their names.
process_of() {
  local id
  id=$(field "pod/$1" ".status.containerStatuses[${2:-0}].containerID")
  ctr --namespace k8s.io tasks list | awk -v id="${id#containerd://}" '$1 == id {print $2}'
}

freeze() { kill -STOP "$(process_of "$@")"; }

# block PORTS POD...: the pods can't dial these ports. Their probes still answer.
block() {
  local pod tables
  for pod in "${@:2}"; do
    for tables in iptables ip6tables; do
      nsenter --net --target "$(process_of "$pod")" $tables -A OUTPUT ! -o lo -p tcp -m multiport --dports "$1" -j DROP
    done
  done
}

replace() {
  host delete pods "$@" --now >/dev/null
  await_up_to_date demo
}

# revoke CLUSTER_ROLE_BINDING: in the tenant, until `allow`. A policy keeps the operator from putting it back.
revoke() {
  tenant get clusterrolebinding "$1" -o json | jq '.metadata |= {name}' >"$WORK/revoked.json"
  forbid "$1" create clusterrolebinding "$1" --clusterrole view
  tenant delete clusterrolebinding "$1" >/dev/null
}

# forbid NAME CREATE_ARGUMENT...: the tenant refuses to create or change objects of this name.
forbid() {
  tenant create -f - >/dev/null <<END
{apiVersion: admissionregistration.k8s.io/v1, kind: ValidatingAdmissionPolicy, metadata: {name: forbid}, spec: {
  matchConstraints: {resourceRules: [{apiGroups: ["*"], apiVersions: ["*"], operations: [CREATE, UPDATE], resources: ["*"]}]},
  validations: [{expression: "request.?name.orValue('') != '$1'"}]}}
---
{apiVersion: admissionregistration.k8s.io/v1, kind: ValidatingAdmissionPolicyBinding, metadata: {name: forbid},
  spec: {policyName: forbid, validationActions: [Deny]}}
END
  eventually fails_with "*'forbid'*" tenant "${@:2}" --dry-run=server
}

as_root_user() { matryoshka connect demo --break-glass -- kubectl --cache-dir "$WORK/cache" "$@" 2>/dev/null; }

allow() {
  as_root_user delete validatingadmissionpolicy/forbid validatingadmissionpolicybinding/forbid >/dev/null
  eventually as_root_user apply -f "$WORK/revoked.json"
}

# overwrite_value MEMBER: succeeds once that member returns the changed value. etcd copies a page to write to it, so an
# attempt may change only a copy that is no longer in use.
overwrite_value() {
  local file offset process tls=/srv/kubernetes/tls
  file=$(volume_of "data-$1")/data/member/snap/db process=$(process_of "$1")
  kill -STOP "$process"
  matching -abo as-it-was-written "$file" | cut -d: -f1 | while read -r offset; do
    printf XX | dd of="$file" bs=1 seek="$offset" conv=notrunc status=none
  done
  kill -CONT "$process"
  host exec "$1" -- etcdctl --cacert $tls/ca.crt --cert $tls/tls.crt --key $tls/tls.key \
    get /registry/configmaps/default/precious --consistency s | grep -a XX-it-was-written >/dev/null
}

# Changes a value in the database of one member, behind etcd's back. The first compaction that covers it compares the members.
corrupt() {
  tenant create configmap precious --from-literal value=as-it-was-written >/dev/null
  eventually overwrite_value "$1"
}

members() {
  control_plane demo "version: $KUBE_VERSION, etcd: {managed: {replicas: 3}}"
  await_up_to_date demo
  turns_false $PART_SECONDS 'EtcdReady UpToDate' freeze demo-etcd-1
  replace demo-etcd-1
  turns_false $PART_SECONDS 'EtcdReady Ready Available' block 2380 demo-etcd-{0,1,2}
  replace demo-etcd-{0,1,2}
  turns_false $CORRUPTION_SECONDS EtcdReady corrupt demo-etcd-2
  await_up_to_date demo
  expect '*removing the member demo-etcd-2, whose data differs*' host events --for etcd/demo-etcd
  expect '' matryoshka etcdctl demo -- alarm list </dev/null
  expect as-it-was-written tenant get configmap precious -o 'jsonpath={.data.value}'
}

# drop_service -A|-D: the rule that drops every packet for the API server's Service.
drop_service() { iptables -w -t raw "$1" PREROUTING --destination "$(field service/demo .spec.clusterIP)" -j DROP; }

# Succeeds once the kubelet waits more than a minute before it starts the container again.
crash_into_backoff() {
  prints '[4-9] null' pods "$1" '.status.containerStatuses[0] | "\(.restartCount) \(.state.running)"' && return
  kill_container "$NAMESPACE" "pod/$(pod_of "$1")" 2>/dev/null || true
  false
}

components() {
  local all='Ready Available UpToDate' type app
  control_plane demo "version: $KUBE_VERSION"
  await_up_to_date demo
  turns_false $PART_SECONDS "EtcdReady $all" freeze demo-etcd-0
  replace demo-etcd-0
  turns_false $PART_SECONDS "APIServerReady $all" freeze "$(pod_of $SERVER)"
  replace "$(pod_of $SERVER)"
  turns_false $PART_SECONDS "EndpointReady $all" freeze "$(pod_of $SERVER)" 1
  replace "$(pod_of $SERVER)"
  turns_false $PART_SECONDS "APIServerReady $all" block 2379 "$(pod_of $SERVER)"
  replace "$(pod_of $SERVER)"
  turns_false $PART_SECONDS "EndpointReady $all" drop_service -A
  POLL=1 eventually crash_into_backoff $SCHEDULER
  drop_service -D
  eventually prints '*Deleted Pod "demo-scheduler-*an outage has ended*' host events --for controlplane/demo
  turns_false $PART_SECONDS 'EndpointReady Ready' revoke matryoshka:cluster-admins
  allow
  for app in $MANAGER $SCHEDULER; do
    type=$([[ $app == "$MANAGER" ]] && echo ControllerManagerReady || echo SchedulerReady)
    turns_false $PART_SECONDS "$type Ready" freeze "$(pod_of "$app")"
    replace "$(pod_of "$app")"
    turns_false $PART_SECONDS "$type Ready" block 6443 "$(pod_of "$app")"
    replace "$(pod_of "$app")"
  done
}

freeze_on_worker() { worker pkill -STOP -f "$1"; }

block_kubelet() { worker iptables "$1" INPUT -p tcp --dport 10250 -j DROP; }

claim_address() {
  tenant create -f - >/dev/null <<<'{apiVersion: v1, kind: Node, metadata: {name: twin}, status: {addresses: [{type: InternalIP, address: 10.250.0.2}]}}'
  # The API server keeps its connection to the kubelet until that breaks.
  worker pkill -f 'helper agent'
}

workers() {
  control_plane demo "version: $KUBE_VERSION, addons: {$KUBE_PROXY, sites: {enabled: true}}, $NODE_PORT"
  # shellcheck disable=SC2119 # it needs no image but the add-ons'
  start_worker
  await_up_to_date demo
  join_worker demo
  turns_false $PART_SECONDS 'TunnelReady UpToDate' freeze_on_worker 'helper agent'
  worker pkill -CONT -f 'helper agent'
  turns_false $PART_SECONDS TunnelReady block_kubelet -I
  block_kubelet -D
  turns_false $PART_SECONDS TunnelReady claim_address
  tenant delete node twin >/dev/null
  turns_false $PART_SECONDS 'SitesReady UpToDate' freeze "$(pod_of sites-demo)"
  replace "$(pod_of sites-demo)"
  turns_false $PART_SECONDS SitesReady block 6443 "$(pod_of sites-demo)"
}

delete_dns() {
  forbid coredns --namespace kube-system create deployment coredns --image none
  tenant --namespace kube-system delete deployment coredns >/dev/null
}

# The quota keeps a new backup from taking the place of the lost one.
delete_backup_files() {
  host create quota no-pods --hard pods=0 >/dev/null
  eventually prints 0 field quota/no-pods .status.hard.pods
  rm -r "$(NAMESPACE=matryoshka-system volume_of matryoshka-backups)/backups/$NAMESPACE"
}

stop_store() { platform scale deployment/matryoshka-backups --replicas 0 >/dev/null; }

change_class() {
  host annotate controlplane/demo matryoshka.onmetal.de/hold=true >/dev/null
  kubectl create -f - >/dev/null <<<"{apiVersion: matryoshka.onmetal.de/v1alpha1, kind: ControlPlaneClass, metadata: {name: truth},
    spec: {default: true, namespaces: [$NAMESPACE], defaults: {scheduler: {extraArgs: [--v=1]}}}}"
}

slow() {
  control_plane demo "version: $KUBE_VERSION"
  await_up_to_date demo
  turns_false $ADDONS_SECONDS 'AddonsReady UpToDate' delete_dns &
  turns_false $FILES_SECONDS BackedUp delete_backup_files
  host delete quota no-pods >/dev/null
  turns_false $STORE_SECONDS BackedUp stop_store
  expect_failure '*matryoshka-backups has no ready pod*' matryoshka doctor
  platform scale deployment/matryoshka-backups --replicas 1 >/dev/null
  wait $!
  turns_false $PART_SECONDS PlatformCurrent change_class
  turns_false $PART_SECONDS Encrypted patch controlplane/demo 'spec: {encryption: {enabled: false}}'
}

without_an_operator() {
  step "without an operator, the commands say that the status is unknown"
  expect '*demo *True*' matryoshka list
  remove_chart
  POLL=2 wait_for $LEASE_SECONDS prints '*demo *Unknown *NoOperator*' matryoshka list
  expect_failure '*no operator holds the Lease*' matryoshka status demo
  install_chart
  eventually prints '*demo *True*' matryoshka list
}

scenario() {
  local lane processes=() process
  install_chart
  restricted_namespace "$NAMESPACE"
  for lane in "${LANES[@]}"; do
    restricted_namespace "truth-$lane"
    mkdir "$WORK/$lane"
    NAMESPACE=truth-$lane WORK=$WORK/$lane "$lane" &
    processes+=($!)
    # Four starts at once would starve each other on two cores.
    NAMESPACE=truth-$lane await_up_to_date demo
  done
  local failed=0
  for process in "${processes[@]}"; do wait "$process" || failed=$((failed + 1)); done
  ((failed == 0)) || die "$failed of the control planes had a condition that didn't tell the truth"
  NAMESPACE=truth-members without_an_operator
}
