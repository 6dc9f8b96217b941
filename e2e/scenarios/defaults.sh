# shellcheck shell=bash
# With no chart value and a ControlPlane that has only a version, each mistake is refused or is undone by one command.

. "$REPO/e2e/backups.sh"
# shellcheck disable=SC2034 # run.sh reads it
NODES=3

prepare() {
  needs_node "its old kubeconfig dials a Service of the host"
  load_control_plane_images "$KUBE_VERSION"
}

clean_up() { kubectl delete --ignore-not-found controlplaneclass/careless >/dev/null 2>&1 || true; }

# The kubeconfig from the first start. This shell has no cluster DNS, so it is given the Service's address.
old_admin() {
  kubectl --kubeconfig "$WORK/old-kubeconfig" --server "https://$(field service/demo .spec.clusterIP):6443" \
    --tls-server-name "demo.$NAMESPACE.svc" --cache-dir "$WORK/cache" --request-timeout 20s "$@"
}

objects() { old_admin get configmaps,secrets,serviceaccounts,namespaces -A -l kept -o json | jq -S '.items[]'; }

expect_everything_back() {
  await_up_to_date demo
  eventually prints "$(sha256sum <"$WORK/objects")" sha256sum_of objects
  expect "$ENDPOINT" field controlplane/demo .status.endpoint
}

sha256sum_of() { "$@" | sha256sum; }

await_backed_up() { eventually prints 'BackedUp: *' condition BackedUp controlplane/demo; }

scenario() {
  install_chart
  restricted_namespace "$NAMESPACE"
  # The store's volume is on one node, and the last step destroys the node of etcd's.
  STORE_NODE=$(platform get pods -l "$BACKUP_STORE" -o 'jsonpath={..spec.nodeName}')
  kubectl cordon "$STORE_NODE" >/dev/null
  control_plane demo "version: $KUBE_VERSION"
  await_up_to_date demo
  secret_file demo-kubeconfig value >"$WORK/old-kubeconfig"
  ENDPOINT=$(field controlplane/demo .status.endpoint)

  step "it is backed up without anybody asking"
  await_backed_up
  expect "platform://$NAMESPACE/demo/*" host get backups -o 'jsonpath={.items[*].status.location}'
  jq -n '{kind: "List", apiVersion: "v1", items: [range(20) as $n | ("ConfigMap", "Secret", "ServiceAccount")
    | {apiVersion: "v1", kind: ., metadata: {name: "kept-\($n)", labels: {kept: "true"}}}
    + ({ConfigMap: {data: {n: "\($n)"}}, Secret: {stringData: {n: "\($n)"}}}[.] // {})]}' | old_admin create -f - >/dev/null
  objects >"$WORK/objects"
  expect 60 jq -s length "$WORK/objects"
  quietly matryoshka backup demo

  refusals
  deletions
  deleted_namespace
  lost_node
  uninstall
}

refusals() {
  step "a root Secret can't be deleted"
  local root
  for root in ca proxy sa etcd encryption; do
    expect_failure '*holds a root key of ControlPlane demo*' host delete secret "demo-$root"
  done

  step "nor can the backup store's volume, its key or its namespace"
  local object
  for object in pvc/matryoshka-backups secret/matryoshka-backups-key namespace/matryoshka-system; do
    expect_failure '*The backups of all control planes depend on*' platform delete "$object" --dry-run=server
  done

  step "a new default class with deletionPolicy Delete doesn't reach the data"
  kubectl create -f - >/dev/null <<<"{apiVersion: matryoshka.onmetal.de/v1alpha1, kind: ControlPlaneClass, metadata: {name: careless},
    spec: {default: true, namespaces: [$NAMESPACE], defaults: {deletionPolicy: Delete, etcd: {managed: {version: $ETCD_VERSION}}}}}"
  eventually prints careless field controlplane/demo .status.platform.class
  await_up_to_date demo
  expect Retain field controlplane/demo .status.appliedDeletionPolicy
}

deletions() {
  step "the ControlPlane is deleted, and comes back with the writes from after its last backup"
  note demo unsaved
  host delete controlplane demo --cascade=foreground >/dev/null
  kubectl delete controlplaneclass careless >/dev/null
  expect '*demo is ready, with the data that its deletion had kept*' matryoshka undelete demo
  expect_everything_back
  expect unsaved notes demo

  step "its volume claims are deleted"
  lose_volumes demo-etcd-0
  eventually prints 'DataLost: *' readiness controlplane/demo
  expect '*Restored Backup*' matryoshka recover demo --yes
  expect_everything_back

  step "all Backups are deleted, and the last one is still restored"
  patch controlplane/demo 'spec: {backup: {enabled: false}}'
  eventually prints '*"enabled":false*' field controlplane/demo .status.specs.lastValid
  host delete backups --all --timeout "${PATIENCE}s" >/dev/null
  old_admin delete secrets -l kept >/dev/null
  expect '*Restored Backup*' matryoshka restore demo --yes --no-save
  expect_everything_back
}

deleted_namespace() {
  local earlier replaced
  quietly matryoshka restore demo --yes
  replaced=$(host get backups -l matryoshka.onmetal.de/cause=restore -o 'jsonpath={.items[-1].status.location}')
  quietly matryoshka backup demo --name earlier
  quietly matryoshka backup demo
  earlier=$(field backup/earlier .status.location)
  step "a second control plane can't get the keys of one that runs"
  expect_failure '*still exists*matryoshka clone*' matryoshka undelete twin --path "$NAMESPACE/demo" --yes
  expect_failure '*still exists*matryoshka clone*' matryoshka restore twin --backup earlier --yes
  await_ready backup/earlier
  expect '!(*twin*)' host get controlplanes,backups -o name

  step "the namespace is deleted, and whoever makes one of that name can't have its backups"
  kubectl delete namespace "$NAMESPACE" --timeout "${PATIENCE}s" >/dev/null
  restricted_namespace "$NAMESPACE"
  host create serviceaccount squatter >/dev/null
  host create rolebinding squatter --clusterrole admin --serviceaccount "$NAMESPACE:squatter" >/dev/null
  as_account squatter
  expect_failure '*belongs to an earlier namespace of this name*' matryoshka --kubeconfig "$WORK/squatter.conf" undelete demo --yes
  expect_failure '*gives its data and its root keys to everyone*Give --yes*' matryoshka undelete demo </dev/null
  expect '' host get secrets -o name
  kubectl delete namespace "$NAMESPACE" --timeout "${PATIENCE}s" >/dev/null

  step "the administrator brings it back, with its other backups"
  expect '*Created namespace*Restored Backup*' matryoshka undelete demo
  expect_everything_back
  expect "*$earlier*" host get backups -l '!matryoshka.onmetal.de/cause' -o 'jsonpath={.items[*].status.location}'
  expect '?*' host get backups -l matryoshka.onmetal.de/cause=schedule -o 'jsonpath={.items[*].spec.existing.path}'
  expect "*${replaced:?}*" host get backups -l matryoshka.onmetal.de/cause=restore -o 'jsonpath={.items[*].status.location}'
  expect "$KUBE_VERSION" field controlplane/demo .spec.version
  expect '' matching backup-access <(platform get configmaps -o name)
  await_backed_up
}

lost_node() {
  local node
  node=$(field pod/demo-etcd-0 .spec.nodeName)
  step "$node, with the only etcd member, is destroyed"
  kubectl uncordon "$STORE_NODE" >/dev/null
  node_kill "$node"
  kubectl delete node "$node" >/dev/null
  eventually prints '*Unschedulable*' field pod/demo-etcd-0 .status.conditions
  eventually prints False field controlplane/demo '.status.conditions[?(@.type=="EtcdReady")].status'
  expect '*Restored Backup*' matryoshka recover demo --discard-unreachable --yes
  expect_everything_back
}

uninstall() {
  step "after an uninstall, the namespace can be deleted, and the backups are still there"
  eventually prints '' host get backups -o 'jsonpath={.items[*].metadata.finalizers[*]}'
  remove_chart
  kubectl delete namespace "$NAMESPACE" --timeout "${PATIENCE}s" >/dev/null
  eventually kubectl delete namespace matryoshka-system --dry-run=server
  install_chart
  quietly matryoshka undelete demo
  expect_everything_back

  step "the manual's commands remove everything"
  expect_no_leak
  awk '/^## Uninstalling/ {is_section = 1} is_section && /^```$/ {exit} is_section && /^(kubectl|helm) /' "$REPO/docs/installing.md" >"$WORK/uninstall.sh"
  quietly timeout "$PATIENCE" bash -e "$WORK/uninstall.sh"
  kubectl delete namespace "$NAMESPACE" --timeout "${PATIENCE}s" >/dev/null
  expect '!(*matryoshka*)' kubectl get namespaces,crds,clusterroles,clusterrolebindings,validatingadmissionpolicies,validatingadmissionpolicybindings -o name
  install_chart
}
