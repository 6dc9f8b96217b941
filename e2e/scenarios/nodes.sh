# shellcheck shell=bash
# On three nodes with no zone labels, a tenant outlives drains, a partition and a dead node. Load balancers work by address and by name.

. "$REPO/e2e/backups.sh"
. "$REPO/e2e/client.sh"
. "$REPO/e2e/workers.sh"
# shellcheck disable=SC2034 # run.sh reads it
NODES=3
SERVERS=kubeapiserver-demo MEMBERS=etcd-demo-etcd
RESUME_SECONDS=15

prepare() {
  needs_node "its client dials the first node"
  "$REPO/scripts/tools.sh" python
  [[ $E2E_PROVIDER != namespace ]] || prepare_workers
  load_control_plane_images "$KUBE_VERSION"
}

clean_up() { [[ $E2E_PROVIDER != namespace ]] || in_sandbox worker_down; }

tenant() { within "$TENANT" "$@"; }

await_whole() {
  eventually prints 'true true true' pods $MEMBERS '.status.containerStatuses[0].ready'
  eventually prints 'Ready: 3 of 3 *' readiness etcd/demo-etcd
  eventually prints '2 2 2' host get deployments -o 'jsonpath={.items[*].status.readyReplicas}'
  await_up_to_date demo
}

scenario() {
  shopt -s extglob
  install_chart
  restricted_namespace "$NAMESPACE"
  expect '' kubectl get nodes -l topology.kubernetes.io/zone -o name --ignore-not-found
  control_plane demo "version: $KUBE_VERSION, replicas: 2, etcd: {managed: {replicas: 3}}, $NODE_PORT"
  await_whole
  step "three members and two API servers are on different nodes"
  expect 3 count_nodes_of $MEMBERS
  expect 2 count_nodes_of $SERVERS
  expect '' condition MembersShareNode controlplane/demo

  drains
  shared_api_node
  short_faults
  dead_node
  needs_sandbox "the faults passed, but the pool of volumes, the load balancers and their worker are the namespace cluster's"
  returning_node
  matryoshka delete demo --purge --yes >/dev/null
  load_balancers
}

drains() {
  local node
  start_client demo 10
  for node in $(nodes_of $MEMBERS); do
    step "$node is drained, while etcd's leader is on $(field "pod/$(field etcd/demo-etcd .status.leader)" .spec.nodeName)"
    quietly kubectl drain "$node" --ignore-daemonsets --delete-emptydir-data --timeout "${PATIENCE}s"
    eventually prints '2 2 2' host get deployments -o 'jsonpath={.items[*].status.readyReplicas}'
    kubectl uncordon "$node" >/dev/null
    await_whole
    expect_no_failure_so_far
  done
  stop_client demo
  expect 2 count_nodes_of $SERVERS
}

shared_api_node() {
  local kept others
  read -r kept _ <<<"$(nodes_of $SERVERS)"
  step "both API servers run on $kept while the other nodes are cordoned, and one moves once they aren't"
  start_client demo 10
  others=$(kubectl get nodes -l '!node-role.kubernetes.io/control-plane' -o name | grep -vx "node/$kept")
  xargs kubectl cordon <<<"$others" >/dev/null
  host delete pods -l matryoshka.onmetal.de/app=$SERVERS --field-selector "spec.nodeName!=$kept" >/dev/null
  eventually prints "$kept $kept" nodes_of $SERVERS
  await_whole
  xargs kubectl uncordon <<<"$others" >/dev/null
  eventually prints 2 count_nodes_of $SERVERS
  await_whole
  stop_client demo
}

# The worst node to lose has etcd's leader and an API server. Until there is one, the leader is made to hand over.
find_worst_node() {
  local leader
  while true; do
    await_whole
    leader=$(field etcd/demo-etcd .status.leader)
    VICTIM=$(field "pod/$leader" .spec.nodeName) VICTIMS_MEMBER=$leader
    [[ " $(nodes_of $SERVERS) " != *" $VICTIM "* ]] || return 0
    host delete pod "$leader" >/dev/null
  done
}

expect_writes_to_have_resumed() {
  end_client demo
  expect true jq -n "$(longest_pause_of demo) <= $RESUME_SECONDS"
}

short_faults() {
  find_worst_node
  step "$VICTIM is cut off until the status names it, and then comes back"
  start_client demo 10
  node_disconnect "$VICTIM"
  eventually prints "NodeUnreachable: *node $VICTIM*" condition UpToDate controlplane/demo
  node_connect "$VICTIM"
  await_whole

  step "it loses power, and starts again with its volumes"
  local member
  member=$(field etcd/demo-etcd ".status.members[?(@.name=='$VICTIMS_MEMBER')].id")
  node_kill "$VICTIM"
  node_start "$VICTIM"
  eventually prints '[1-9]*' field "pod/$VICTIMS_MEMBER" '.status.containerStatuses[0].restartCount'
  await_whole
  expect "$member" field etcd/demo-etcd ".status.members[?(@.name=='$VICTIMS_MEMBER')].id"
  expect_writes_to_have_resumed
}

dead_node() {
  find_worst_node
  step "$VICTIM, with etcd's leader and an API server, dies for good"
  local cure=("kubectl delete node $VICTIM" "kubectl -n $NAMESPACE delete pvc data-$VICTIMS_MEMBER") command
  start_client demo 10
  node_kill "$VICTIM"
  eventually prints "NodeUnreachable: etcd: *node $VICTIM*${cure[0]}*${cure[1]}" condition UpToDate controlplane/demo
  step "  $(condition UpToDate controlplane/demo)"
  eventually prints 'Ready: *' readiness controlplane/demo
  step "its API server is replaced sooner than after Kubernetes' five minutes"
  wait_for 120 prints "!(*$VICTIM*)" nodes_of $SERVERS
  eventually prints 2 count_nodes_of $SERVERS

  step "the cure that the status gives brings three members back, and it says that two share a node"
  for command in "${cure[@]}"; do quietly sh -c "$command"; done
  await_whole
  expect_writes_to_have_resumed
  expect 'MembersShareNode: node * runs several members, which fail together: demo-etcd-?, demo-etcd-?. *' condition MembersShareNode controlplane/demo
}

members() { field etcd/demo-etcd '.status.members[*].id'; }

returning_node() {
  step "$VICTIM returns without a volume to offer, so no member leaves the shared node"
  local before volumes
  before=$(members)
  volumes=$(kubectl get persistentvolumes -o name | grep -F "/$VICTIM.")
  xargs kubectl patch --patch '{"spec": {"storageClassName": "withheld"}}' <<<"$volumes" >/dev/null
  node_start "$VICTIM"
  eventually prints "*didn't find available persistent volumes*" condition MembersShareNode controlplane/demo
  expect "$before" members

  step "once it has volumes, a member moves there, and no request fails"
  start_client demo 10
  xargs kubectl patch --patch '{"spec": {"storageClassName": "standard"}}' <<<"$volumes" >/dev/null
  eventually prints 3 count_nodes_of $MEMBERS
  await_whole
  stop_client demo
  eventually prints '' condition MembersShareNode controlplane/demo
  eventually prints 'data-demo-etcd-0 data-demo-etcd-1 data-demo-etcd-2' host get pvc -o 'jsonpath={.items[*].metadata.name}'
  expect '' host get pods -l matryoshka.onmetal.de/app=placement-$MEMBERS -o name
}

load_balancers() {
  step "a load balancer with an address is dialled directly"
  TENANT=balanced
  control_plane balanced "version: $KUBE_VERSION, expose: {type: LoadBalancer}"
  await_up_to_date balanced
  local address
  address=$(field service/balanced '.status.loadBalancer.ingress[0].ip')
  expect "$address:6443" outside balanced get endpointslice kubernetes -o 'jsonpath={..addresses[0]}:{..port}'
  matryoshka delete balanced --purge --yes >/dev/null

  step "one with only a hostname gives a worker's pods a working kubernetes Service"
  TENANT=named
  control_plane named "version: $KUBE_VERSION, addons: {$KUBE_PROXY}, tunnel: {enabled: false},
    expose: {type: LoadBalancer, annotations: {sandbox.test/hostname: api.nodes.test}}"
  await_up_to_date named
  expect '\[{"hostname":"api.nodes.test"}\]' field service/named .status.loadBalancer.ingress
  start_worker "$CURL_IMAGE"
  # Like a worker outside the host, it has no way to the host's Services.
  worker ip route add blackhole "$(field service/named .spec.clusterIP)/32"
  join_worker named
  await_system_pods
  local account=/var/run/secrets/kubernetes.io/serviceaccount
  tenant run client --image "$CURL_IMAGE" --restart OnFailure --command -- sh -c \
    "curl --fail --cacert $account/ca.crt --oauth2-bearer \$(cat $account/token) https://kubernetes.default.svc/api" >/dev/null
  eventually prints Succeeded tenant get pod client -o 'jsonpath={.status.phase}'
}
