# shellcheck shell=bash
# Operations that overlap with a stalled rollout, fail halfway or are applied again. The tenant keeps its data throughout.

. "$REPO/e2e/backups.sh"

prepare() {
  needs_node "it reaches into the node's volumes and processes"
  load_control_plane_images "$KUBE_VERSION"
  load_etcd_image "$(etcd_patch 3.5)"
}

# operation NAME SPEC_FIELDS
operation() {
  host apply -f - >/dev/null <<<"{apiVersion: matryoshka.onmetal.de/v1alpha1, kind: ControlPlaneOperation, metadata: {name: $1},
    spec: {controlPlane: demo, $2}}"
}

phase() { field "hcpo/$1" '.status.phase} {.status.message'; }

snapshot_of() { echo "$(volume_of demo-backups)/$(field "backup/$1" .status.location | cut -d/ -f4-)/snapshot.zst.age"; }

# pool ARGUMENT...: etcdctl as the owner of the shared etcd.
pool() { matryoshka etcdctl pool -- "$@" </dev/null; }

scenario() {
  install_chart
  restricted_namespace "$NAMESPACE"
  host apply -f - >/dev/null <<<"{apiVersion: matryoshka.onmetal.de/v1alpha1, kind: Etcd, metadata: {name: pool}, spec: {sharedWith: [$NAMESPACE]}}"
  control_plane demo "version: $KUBE_VERSION, $NODE_PORT, $MANUAL_ON_VOLUME"
  await_up_to_date demo
  note demo a-first
  quietly matryoshka backup demo --name first
  stalled_rollout
  half_restored
  unusable_target
  old_requests
}

stalled_rollout() {
  step "a restore during a stalled rollout starts the pods that worked, even under an invalid spec"
  note demo dropped
  patch controlplane/demo 'spec: {apiServer: {extraArgs: [--no-such-flag=1]}, etcd: {managed: {extraArgs: [--no-such-flag=1]}}}'
  eventually prints 'Crashing: *no-such-flag*' condition APIServerReady controlplane/demo
  patch controlplane/demo 'spec: {backup: {schedule: nonsense}}'
  eventually prints 'InvalidSpec: *' readiness controlplane/demo
  operation undo 'type: Restore, backup: first'
  eventually prints 'Succeeded Restored Backup "first"' phase undo
  eventually prints a-first notes demo
  expect '*Restored Backup "first". demo serves with its last valid spec*spec.backup.schedule*' matryoshka restore demo --yes --no-save --backup first

  step "a move waits for that rollout, and runs once the spec is corrected"
  patch controlplane/demo 'spec: {backup: {schedule: null}, etcd: {managed: null, shared: {name: pool}}}'
  eventually prints '*the move waits for a rollout*' condition UpToDate controlplane/demo
  note demo b-kept
  patch controlplane/demo 'spec: {apiServer: null}'
  await_up_to_date demo
  expect 'a-first b-kept' notes demo
  expect '*Move*Succeeded*Moved to the shared Etcd*' host get hcpo
}

half_restored() {
  step "a restore that is cut off after it has deleted the keys keeps the API down, and keeps trying"
  fill demo 40 900000
  quietly matryoshka backup demo --name big
  note demo c-latest
  local marker process snapshot
  marker=$(field controlplane/demo '.status.sharedKeys[0].prefix')matryoshka-whole snapshot=$(snapshot_of big)
  operation halfway 'type: Restore, backup: big'
  POLL=0.02 wait_for "$PATIENCE" pgrep -f "helper job .*\"load\".*/$NAMESPACE/"
  process=$(pgrep -f "helper job .*\"load\".*/$NAMESPACE/")
  POLL=0.01 wait_for 120 sh -c "grep -q '\"loading\"' $NODE_ROOT/var/log/pods/${NAMESPACE}_demo-load*/work/0.log"
  kill -STOP "$process"
  # The job logs its step just before it deletes the keys, so this makes sure that the marker is gone.
  pool del "$marker" >/dev/null
  mv "$snapshot" "$WORK/snapshot"
  kill -KILL "$process"
  eventually prints 'Running *the API stays down*' phase halfway
  expect 0 field kubeapiserver/demo .spec.replicas
  patch hcpo/halfway 'spec: {cancel: true}'
  eventually prints 'Running spec.cancel has no effect*' phase halfway

  step "a restore of the backup that it took first replaces it, and brings back the latest writes"
  quietly matryoshka restore demo --yes --backup "$(host get backups --sort-by .metadata.creationTimestamp -o 'jsonpath={.items[-1].metadata.name}')"
  expect 'Cancelled *has replaced this operation' phase halfway
  expect 'a-first b-kept c-latest' notes demo
  within demo delete configmaps -l filler >/dev/null
}

unusable_target() {
  step "a move to an etcd that can't get its volume stops nothing, and goes on once the class is corrected"
  patch controlplane/demo 'spec: {etcd: {shared: null, managed: {storage: {storageClassName: typo}}}}'
  eventually prints 'StorageUnavailable: the move waits for the new etcd: *no StorageClass "typo"*' condition UpToDate controlplane/demo
  note demo d-served
  patch controlplane/demo 'spec: {etcd: {managed: {storage: {storageClassName: standard}}}}'
  await_up_to_date demo
  expect "Moved to the control plane's own etcd*" field controlplane/demo .status.lastRequest.message
  expect 'a-first b-kept c-latest d-served' notes demo
}

old_requests() {
  step "after a purge and a restore from a backup, the old requests in Git don't run again"
  local request
  request=$(field controlplane/demo '.metadata.annotations.matryoshka\.onmetal\.de/restore')
  quietly matryoshka backup demo --name latest
  quietly matryoshka delete demo --purge --yes
  host delete hcpo undo >/dev/null
  quietly matryoshka restore demo --backup latest
  host annotate controlplane/demo "matryoshka.onmetal.de/restore=$request" >/dev/null
  operation undo 'type: Restore, backup: first'
  eventually prints 'Skipped *' phase undo
  patch controlplane/demo 'spec: {recoveryPolicy: Manual}'
  await_up_to_date demo
  expect restoreFrom field controlplane/demo .status.lastRequest.token
  expect 'a-first b-kept c-latest d-served' notes demo
}
