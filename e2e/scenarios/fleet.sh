# shellcheck shell=bash
# Five tenants under load take a new operator, its rollback and a bad class two at a time, and no request fails.

. "$REPO/e2e/backups.sh"
TENANTS=(a b c d e)
HOLD=matryoshka.onmetal.de/hold

prepare() {
  needs_node "its clients dial the Services from the node"
  load_control_plane_images "$KUBE_VERSION"
}

# The node has little to spare.
eventually() { POLL=2 wait_for "$PATIENCE" "$@"; }

clean_up() { kubectl delete --ignore-not-found controlplaneclass/fleet >/dev/null 2>&1 || true; }

# Three writes a second, each on a new connection.
start_load() {
  admin "$1" --version >/dev/null
  curl --silent --no-buffer --rate 3/s --max-time 30 --http1.1 --header 'Connection: close' --cacert "$WORK/$1-ca.crt" \
    --cert "$WORK/$1-tls.crt" --key "$WORK/$1-tls.key" --json '{"metadata": {"generateName": "written-"}}' \
    --write-out "%{stderr}$1 %{http_code} %{errormsg}\n" "https://$(field "service/$1" .spec.clusterIP):6443/api/v1/namespaces/default/configmaps?fieldManager=w[1-100000]" \
    >/dev/null 2>"$WORK/$1.answers" &
}

has_more_answers() { (($(wc -l <"$WORK/$1.answers") > $2)); }

expect_no_failed_request() {
  local name
  for name in "${TENANTS[@]}"; do eventually has_more_answers "$name" $(($(wc -l <"$WORK/$name.answers") + 2)); done
  expect '' matching -h '^. [0-9]\{3\} .\|^. [013-9]' "$WORK"/*.answers
  step "  all $(cat "$WORK"/*.answers | wc -l) requests so far have succeeded"
}

# of_tenants JQ
of_tenants() { host get controlplanes -o json | jq -r "[.items[] | $1] | join(\" \")"; }

reasons() { of_tenants '.status.conditions[] | select(.type == "PlatformCurrent").reason | sub("Platform"; "")'; }

sorted_reasons() { reasons | tr ' ' '\n' | sort | xargs; }

sidecars() { host get deployments "${TENANTS[@]}" -o json | jq -r '[.items[].spec.template.spec.containers[1].image | split(":")[1]] | join(" ")'; }

pod_ids() { host get pods -o json | jq -r '[.items[].metadata | select(.deletionTimestamp | not).uid] | sort | join(" ")'; }

etcd_ids() { host get pods "${TENANTS[@]/%/-etcd-0}" -o 'jsonpath={.items[*].metadata.uid}'; }

# From the Deployments, and not from what the operator says of itself.
watch_rollouts() {
  kubectl --namespace "$NAMESPACE" get deployments --watch >"$WORK/rollouts" \
    -o 'jsonpath={.metadata.name} {.metadata.generation} {.status.observedGeneration} {.status.replicas}/{.status.updatedReplicas}/{.status.availableReplicas}{"\n"}' &
  WATCH=$!
}

most_at_once() {
  kill "$WATCH"
  jq -Rn '[foreach (inputs | split(" ")) as [$name, $wanted, $seen, $pods] ({}; .[$name] = ($wanted != $seen or $pods != "1/1/1");
    [to_entries[] | select(.value).key[:1]] | unique | length)] | max' "$WORK/rollouts"
}

scenario() {
  local name members
  install_chart
  restricted_namespace "$NAMESPACE"
  node_exec "$FIRST_NODE" ctr --namespace k8s.io images tag --force docker.io/library/matryoshka:{"$IMAGE_TAG",next} >/dev/null
  kubectl apply -f - >/dev/null <<<"{apiVersion: matryoshka.onmetal.de/v1alpha1, kind: ControlPlaneClass, metadata: {name: fleet},
    spec: {default: true, namespaces: [$NAMESPACE]}}"
  # This class replaces the one that names the packaged etcd, so each tenant names the version that the node has.
  for name in "${TENANTS[@]}"; do control_plane "$name" "version: $KUBE_VERSION, etcd: {managed: {version: $ETCD_VERSION}}"; done
  for name in "${TENANTS[@]}"; do await_up_to_date "$name" && start_load "$name"; done
  members=$(etcd_ids)

  upgrade
  rollback
  bad_class
  reinstall
  expect "$members" etcd_ids
}

upgrade() {
  step "a new operator rolls two at a time, also when it is killed, and passes over one that is held"
  host annotate controlplane e $HOLD=true >/dev/null
  watch_rollouts
  install_chart --set image.tag=next
  eventually prints '*RollingOut*RollingOut*' reasons
  kill_operator
  eventually prints 'Current Current Current Current Held' reasons
  expect "next next next next $IMAGE_TAG" sidecars
  expect 2 most_at_once

  step "that one still gets a new certificate, and then its turn"
  host delete secret e-apiserver >/dev/null
  eventually prints 2 revision e
  await_up_to_date e
  expect "next next next next $IMAGE_TAG" sidecars
  host annotate controlplane e $HOLD- >/dev/null
  eventually prints 'Current Current Current Current Current' reasons
  expect 'next next next next next' sidecars
  expect_no_failed_request
}

rollback() {
  step "so does the rollback"
  watch_rollouts
  helm rollback matryoshka --namespace matryoshka-system --wait >/dev/null
  eventually prints "$IMAGE_TAG $IMAGE_TAG $IMAGE_TAG $IMAGE_TAG $IMAGE_TAG" sidecars
  eventually prints 'Current Current Current Current Current' reasons
  expect 2 most_at_once
  expect_no_failed_request
}

bad_class() {
  step "pods that wait for a node are no fault yet, and no other tenant starts to roll meanwhile"
  local before
  before=$(pod_ids)
  watch_rollouts
  patch controlplaneclass/fleet 'spec: {defaults: {pods: {nodeSelector: {pool: absent}}}}'
  eventually prints '*waits for a node*waits for a node*' of_tenants '.status.conditions[] | select(.type == "APIServerReady").message'
  expect 'RollingOut RollingOut WaitingForTurn WaitingForTurn WaitingForTurn' sorted_reasons

  step "a class whose images can't be pulled stops after the first two, also across a restart"
  patch controlplaneclass/fleet 'spec: {defaults: {pods: null, imageRegistry: absent.test}}'
  eventually prints 'Halted Halted Halted UpdateFailed UpdateFailed' sorted_reasons
  eventually prints '*keeps its old spec*keeps its old spec*' of_tenants '.status.conditions[] | select(.type == "EtcdReady").message'
  kill_operator
  expect_no_failed_request
  eventually prints 'Halted Halted Halted UpdateFailed UpdateFailed' sorted_reasons
  expect 'True True True True True' of_tenants '.status.conditions[0].status'
  step "undoing it leaves every pod as it was"
  patch controlplaneclass/fleet 'spec: {defaults: null}'
  eventually prints 'Current Current Current Current Current' reasons
  expect 2 most_at_once
  eventually prints "$before" pod_ids
}

reinstall() {
  step "removing the chart and installing it again rolls nothing, and switching a group off keeps its CRDs"
  local before name
  before=$(pod_ids)
  remove_chart
  install_chart
  install_chart --set apis.devops=false
  kubectl get crd clusters.devops.k8s.io >/dev/null
  for name in "${TENANTS[@]}"; do
    patch "controlplane/$name" 'spec: {recoveryPolicy: Manual}'
    await_up_to_date "$name"
  done
  expect "$before" pod_ids
  expect_no_failed_request
}
