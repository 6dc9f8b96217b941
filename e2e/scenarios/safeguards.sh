# shellcheck shell=bash
# Bad backups, bad stores and killed processes: each is named or overcome, and harms neither the tenant nor an earlier backup.

. "$REPO/e2e/backups.sh"
SMALL=/var/lib/volumes/small

prepare() { prepare_backups; }

clean_up() {
  host delete pvc small --wait=false >/dev/null 2>&1 || true
  kubectl delete pv small --wait=false >/dev/null 2>&1 || true
  node_exec "$FIRST_NODE" umount --lazy $SMALL 2>/dev/null || true
}

tenant_pods() { host get pods -l 'matryoshka.onmetal.de/app in (etcd-demo-etcd,kubeapiserver-demo)' -o 'jsonpath={.items[*].metadata.uid}'; }

scenario() {
  install_chart
  restricted_namespace "$NAMESPACE"
  control_plane demo "version: $KUBE_VERSION, $NODE_PORT, $MANUAL_ON_VOLUME"
  await_up_to_date demo
  fill demo 40 900000
  note demo a-first
  quietly matryoshka backup demo --name first
  note demo b-later
  FIRST=$(volume_of demo-backups)/$(field backup/first .status.location | cut -d/ -f4-)
  local pods sums
  pods=$(tenant_pods) sums=$(sha256sum "$FIRST"/*)

  bad_backups
  bad_stores
  killed_backups
  retention
  expect "$pods" tenant_pods
  expect 'a-first b-later' notes demo
  killed_restores
  expect "$sums" sha256sum "$FIRST"/*

  step "backups outlive even a purge, and bring the control plane back"
  matryoshka delete demo --purge --yes >/dev/null
  quietly matryoshka restore demo --backup first
  expect a-first notes demo

  step "the backups on a volume that was deleted stay lost, although a new claim has its name"
  host delete pvc demo-backups >/dev/null
  quietly matryoshka backup demo --name anew
  eventually prints 'DataLost: the files of * are gone*' readiness backup/first
}

# refused FILE PATTERN COMMAND...: a restore, after the command has spoilt the file.
refused() {
  cp -p "$FIRST/$1" "$WORK/whole"
  "${@:3}"
  expect_failure "*$2*The data of demo is as it was" matryoshka restore demo --backup first --yes
  cp -p "$WORK/whole" "$FIRST/$1"
}

set_key() { host patch secret demo-backup-key --patch "$(jq -n --arg key "$1" '{stringData: {$key}}')" >/dev/null; }

bad_backups() {
  step "a truncated or altered backup, and a wrong key, are refused before anything stops"
  local snapshot=$FIRST/snapshot.zst.age key
  refused snapshot.zst.age 'cut short or altered' truncate --size -1000 "$snapshot"
  refused snapshot.zst.age 'cut short or altered' dd if=/dev/zero "of=$snapshot" bs=16 count=1 seek=9000 conv=notrunc status=none
  refused cluster.json.age 'the file is damaged' truncate --size -1 "$FIRST/cluster.json.age"
  refused index.json 'index.json is altered' sed -i 's/"revision": /&1/' "$FIRST/index.json"
  key=$(secret_file demo-backup-key key)
  set_key "$(cat "$S3_HOME/key")"
  eventually prints 'KeyMissing: *no longer has the key*' readiness backup/first
  eventually prints 'BackupFailing: There is no good backup. *' condition BackedUp controlplane/demo
  control_plane wrong "version: $KUBE_VERSION, restoreFrom: {existing: {store: {}, keySecret: {name: demo-backup-key}, path: $NAMESPACE/demo}}"
  eventually prints 'JobFailed: *encrypted with another key*' readiness controlplane/wrong
  host delete controlplane wrong >/dev/null
  set_key "$(cat "$S3_HOME/key")"$'\n'"$key"
  await_ready backup/first
}

bad_stores() {
  step "a misspelt StorageClass can be corrected, a full volume is named, and the backup completes once there is room"
  node_exec "$FIRST_NODE" mount --mkdir -t tmpfs -o size=1m tmpfs $SMALL
  kubectl create -f - >/dev/null <<END
{apiVersion: v1, kind: PersistentVolume, metadata: {name: small}, spec: {
  storageClassName: small, capacity: {storage: 10Gi}, accessModes: [ReadWriteOnce], local: {path: $SMALL},
  nodeAffinity: {required: {nodeSelectorTerms: [{matchExpressions: [{key: kubernetes.io/hostname, operator: In, values: [$FIRST_NODE]}]}]}}}}
END
  patch controlplane/demo 'spec: {backup: {store: {volume: {claimName: unnamed, storageClassName: typo}}}}'
  backup unnamed demo
  eventually prints typo field pvc/unnamed .spec.storageClassName
  patch controlplane/demo 'spec: {backup: {store: {volume: {storageClassName: null}}}}'
  await_ready backup/unnamed
  host delete backup unnamed >/dev/null
  patch controlplane/demo 'spec: {backup: {store: {volume: {claimName: small, storageClassName: typo}}}}'
  backup full demo
  eventually prints typo field pvc/small .spec.storageClassName
  patch controlplane/demo 'spec: {backup: {store: {volume: {storageClassName: small}}}}'
  eventually prints 'BackupFailing: The last good backup is "first"*No space left*' condition BackedUp controlplane/demo
  node_exec "$FIRST_NODE" mount -o remount,size=200m $SMALL
  await_ready backup/full
  host delete backup full >/dev/null

  step "so are an unreachable store and wrong credentials, and an upgrade waits"
  give_secrets
  patch secret/s3 'stringData: {AWS_SECRET_ACCESS_KEY: wrong}'
  patch controlplane/demo "spec: {version: ${KUBE_VERSION%.*}.99, backup: {beforeUpgrade: true, ${S3_STORE/s3:/volume: null, s3:}}}"
  eventually prints 'UpgradeHeld: *waits for a backup*onnection refused*' condition UpToDate controlplane/demo
  start_s3
  eventually prints 'UpgradeHeld: *403*' condition UpToDate controlplane/demo
  patch controlplane/demo "spec: {version: $KUBE_VERSION}"
  patch secret/s3 'stringData: {AWS_SECRET_ACCESS_KEY: secret-of-tester}'
  eventually prints 'BackedUp: *"demo-before-v1-*-99-*' condition BackedUp controlplane/demo
  host delete backups -l matryoshka.onmetal.de/cause=upgrade >/dev/null
  stop_s3
  patch controlplane/demo 'spec: {backup: {beforeUpgrade: null, keySecret: null, store: {s3: null, volume: {}}}}'
}

# kill_at VERB STEP: the pod's process, as soon as its log has the step.
kill_at() {
  local process pod
  POLL=0.02 wait_for "$PATIENCE" pgrep -f "helper job .*\"$1\""
  process=$(pgrep -f "helper job .*\"$1\"")
  pod=$(tr '\0' '\n' <"/proc/$process/environ" | sed -n 's/^HOSTNAME=//p')
  POLL=0.01 wait_for 60 grep -q "$2" "$NODE_ROOT/var/log/pods/${NAMESPACE}_$pod"_*/work/0.log
  kill -KILL "$process"
  POLL=0.02 wait_for 60 test ! -e "/proc/$process"
}

killed_backups() {
  step "a backup completes although its pod is killed at each step, and the operator too"
  backup killed demo
  local each
  for each in '"saving"' '"reading"' 'scratch'; do kill_at save "$each"; done
  eventually prints '*ended without a result*' field backup/killed .status.lastFailure
  kill_operator
  await_ready backup/killed
  expect 'cluster.json.age index.json snapshot.zst.age' xargs < <(ls "$(volume_of demo-backups)/$(field backup/killed .status.location | cut -d/ -f4-)")
}

scheduled() { host get backups -l matryoshka.onmetal.de/cause=schedule -o 'jsonpath={.items[*].metadata.name}'; }

is_replaced() { [[ $(scheduled) == demo-20* && $(scheduled) != *"$1"* ]]; }

retention() {
  step "a schedule keeps its newest, and a metric gives the age"
  patch controlplane/demo "spec: {backup: {enabled: true, schedule: '* * * * *', keep: 1}}"
  eventually prints 'BackedUp: *"demo-20*' condition BackedUp controlplane/demo
  eventually is_replaced "$(field controlplane/demo .status.lastBackup)"
  patch controlplane/demo 'spec: {backup: {enabled: false}}'
  expect "*matryoshka_backup_age_seconds{namespace=\"$NAMESPACE\",name=\"demo\"} [0-9]*" operator_metrics
}

killed_restores() {
  step "so does a restore"
  host annotate --overwrite controlplane demo matryoshka.onmetal.de/restore=first@once >/dev/null
  kill_at check '"reading"'
  kill_operator
  local each
  for each in '"reading"' '"restoring"'; do kill_at seed "$each"; done
  kill_operator
  eventually prints '*"Starting"*' field configmap/demo-record '.data.record\.json'
  kill_operator
  eventually prints 'first@once true' field controlplane/demo '.status.lastRequest.token} {.status.lastRequest.succeeded'
  await_up_to_date demo
  expect a-first notes demo

  step "a backup that goes bad after its check leaves the old data in place"
  note demo c-kept
  host annotate --overwrite controlplane demo matryoshka.onmetal.de/restore=first@twice@no-save >/dev/null
  POLL=0.05 wait_for "$PATIENCE" prints 0 field kubeapiserver/demo .spec.replicas
  mv "$FIRST/snapshot.zst.age" "$WORK/whole"
  eventually prints 'first@twice@no-save false' field controlplane/demo '.status.lastRequest.token} {.status.lastRequest.succeeded'
  mv "$WORK/whole" "$FIRST/snapshot.zst.age"
  await_up_to_date demo
  expect 'a-first c-kept' notes demo
}
