# shellcheck shell=bash
# Ten times the usual input may cost ten times the time, with the platform's store. docs/benchmarks.md has the method.

. "$REPO/e2e/backups.sh"
TENANTS=100
# More at once would only slow each other on two cores.
STARTING_AT_ONCE=3

prepare() {
  needs_node "it reads the memory of the store's process"
  load_control_plane_images "$KUBE_VERSION"
}

# timed NAME COMMAND...
timed() {
  local started=$EPOCHREALTIME
  quietly "${@:2}"
  jq -n "$EPOCHREALTIME - $started" >"$WORK/$1.seconds"
}

# report WHAT VALUE LIMIT DETAILS
report() {
  local verdict
  verdict=$(jq -rn "if $2 <= $3 then \"holds\" else \"MISSED\" end")
  printf '%-52s %7.2f  at most %s: %-7s %s\n' "$1" "$2" "$3" "$verdict" "$4" | tee -a "$WORK/report"
}

# compare WHAT NAME: the times NAME-usual and NAME-tenfold.
compare() {
  local usual tenfold
  usual=$(<"$WORK/$2-usual.seconds") tenfold=$(<"$WORK/$2-tenfold.seconds")
  report "$1" "$(jq -n "$tenfold / $usual")" 10 "$(printf '%.1f and %.1f s' "$usual" "$tenfold")"
}

# back_up_and_restore SIZE
back_up_and_restore() {
  timed "backup-$1" matryoshka backup demo --name "$1" --timeout 1h
  timed "restore-$1" matryoshka restore demo --backup "$1" --no-save --yes --timeout 1h
  await_up_to_date demo
  patch "backup/$1" 'spec: {deletionPolicy: Delete}'
  eventually prints '*backup-files*' field "backup/$1" .metadata.finalizers
  host delete "backup/$1" >/dev/null
}

# add_secrets COUNT
add_secrets() {
  admin demo --fail --parallel --parallel-max 8 --no-progress-meter --json '{"metadata": {"generateName": "s-"}, "stringData": {"a": "b"}}' \
    "https://$NODE_IP:30443/api/v1/namespaces/default/secrets?fieldManager=w[1-$1]" >/dev/null
}

many_objects() {
  local size
  for size in usual:1000 tenfold:9000; do
    add_secrets "${size#*:}"
    back_up_and_restore "${size%:*}"
    timed "rewrite-${size%:*}" matryoshka rotate demo --only encryption-key --timeout 1h
  done
  compare "1,000 and 10,000 Secrets: a backup" backup
  compare "  a restore" restore
  compare "  a rotation of their key" rewrite
}

large_database() {
  local size
  for size in usual:220 tenfold:2000; do
    fill demo "${size#*:}" 900000
    step "the database has $(($(stat -c %s "$(volume_of data-demo-etcd-0)/data/member/snap/db") / 1000000)) MB"
    back_up_and_restore "${size%:*}"
  done
  compare "200 MB and 2 GB: a backup" backup
  compare "  a restore" restore
}

# A sleeping tenant has its data and no pod, so a hundred of them fit on this host.
add_sleepers() {
  local number
  for ((number = $1; number <= TENANTS; number += STARTING_AT_ONCE)); do
    control_plane "t$number" "version: $KUBE_VERSION, deletionPolicy: Delete, backup: {enabled: false}, etcd: {shared: {name: pool}}"
    host wait --for condition=Ready "controlplane/t$number" --timeout 10m >/dev/null
    matryoshka sleep "t$number" --until-woken --wait=false >/dev/null
  done
}

# back_up_all COUNT
back_up_all() {
  jq -n --argjson count "$1" 'range(1; $count + 1) | {apiVersion: "matryoshka.onmetal.de/v1alpha1", kind: "Backup",
    metadata: {name: "of-\($count)-\(.)", labels: {count: "\($count)"}}, spec: {controlPlane: "t\(.)"}}' | host create -f -
  host wait --for condition=Ready backups -l "count=$1" --timeout 1h
}

many_tenants() {
  local first processes=()
  host create -f - >/dev/null <<<"{apiVersion: matryoshka.onmetal.de/v1alpha1, kind: Etcd, metadata: {name: pool}, spec: {version: $ETCD_VERSION, sharedWith: [$NAMESPACE]}}"
  for first in $(seq $STARTING_AT_ONCE); do
    add_sleepers "$first" &
    processes+=($!)
  done
  for first in "${processes[@]}"; do wait "$first"; done
  eventually prints pod/pool-0 host get pods -o name
  timed crowd-usual back_up_all $((TENANTS / 10))
  timed crowd-tenfold back_up_all $TENANTS
  compare "$((TENANTS / 10)) and $TENANTS tenants that back up at once" crowd
}

past_the_quota() {
  install_chart --set backupStore.quota=10Mi
  # The store has restarted. This keeps the wait for it out of the time.
  eventually fails_with '*quota*' matryoshka backup demo
  host delete backups --all >/dev/null
  timed refusal fails_with '*quota*' matryoshka backup demo --name refused
  host delete backup/refused >/dev/null
  report "2 GB past a quota of 10 MiB, against a whole backup" \
    "$(jq -n "$(<"$WORK/refusal.seconds") / $(<"$WORK/backup-tenfold.seconds")")" 0.5 "$(printf '%.1f s' "$(<"$WORK/refusal.seconds")")"
}

report_store_memory() {
  expect 0 platform get pods -l "$BACKUP_STORE" -o 'jsonpath={..restartCount}'
  report "  Peak MiB of the store" "$(awk '/^VmHWM/ {print $2 / 1024}' "/proc/$(pgrep -f 'matryoshka helper backup-store')/status")" 128 ''
}

scenario() {
  install_chart
  restricted_namespace "$NAMESPACE"
  control_plane demo "version: $KUBE_VERSION, deletionPolicy: Delete, backup: {enabled: false}, $NODE_PORT,
    etcd: {managed: {storage: {size: 10Gi}}}"
  await_up_to_date demo
  many_objects
  large_database
  report_store_memory
  past_the_quota
  quietly matryoshka delete demo --yes
  install_chart
  many_tenants
  report_store_memory
  ! grep -q MISSED "$WORK/report" || die "a target was missed"
}
