# shellcheck shell=bash
# Backup and restore against etcd's own tools. docs/benchmarks.md has the method.

. "$REPO/e2e/backups.sh"
ROUNDS=3

prepare() { prepare_backups; }

# timed SERIES COMMAND...
timed() {
  local started=$EPOCHREALTIME
  quietly "${@:2}"
  jq -n "$EPOCHREALTIME - $started" >>"$WORK/$1"
}

median() { jq -s 'sort[length / 2 | floor] * 100 | round / 100' "$WORK/$1"; }

# report WHAT VALUE UNIT [LIMIT]
report() {
  local verdict=
  [[ ! ${4:-} ]] || verdict=$(jq -rn "\"at most $4: \" + if $2 <= $4 then \"holds\" else \"MISSED\" end")
  printf '%-62s %8.2f %-6s %s\n' "$1" "$2" "$3" "$verdict" | tee -a "$WORK/report"
}

# The kernel keeps each process's peak, so only the last moments of one can be missed.
watch_memory() {
  local process
  while true; do
    for process in $(pgrep -f 'matryoshka helper job'); do awk '/^VmHWM/ {print $2 / 1024}' "/proc/$process/status" 2>/dev/null || true; done
    sleep 0.2
  done >>"$WORK/memory"
}

snapshot() {
  "$ETCD_PROGRAMS/etcdctl" --endpoints "https://$(field service/demo-etcd .spec.clusterIP):2379" --insecure-skip-tls-verify \
    --cert "$WORK/etcd.crt" --key "$WORK/etcd.key" snapshot save "$WORK/snapshot.db"
}

# start NAME SPEC_FIELDS
start() {
  control_plane "$1" "version: $KUBE_VERSION, deletionPolicy: Delete, ${2:-}"
  host wait --for condition=Ready "controlplane/$1" --timeout 10m
}

measure() {
  local megabytes=$1 round name
  rm -f "$WORK"/{save,ours,whole,unpack,cold,restore}
  : >"$WORK/memory"
  for ((round = 0; round < ROUNDS; round++)); do
    name=b$megabytes-$round
    timed save snapshot
    timed whole matryoshka backup demo --name "$name"
    host get events --field-selector "involvedObject.name=$name,reason=Saved" -o 'jsonpath={.items[0].message}' | sed 's/.* in \([0-9.]*\) s.*/\1\n/' >>"$WORK/ours"
    timed unpack "$ETCD_PROGRAMS/etcdutl" snapshot restore "$WORK/snapshot.db" --data-dir "$WORK/data"
    rm -r "$WORK/data"
    timed cold start copy
    quietly matryoshka delete copy --purge --yes
    timed restore start copy "restoreFrom: {backup: $name}"
    quietly matryoshka delete copy --purge --yes
  done
  report "Database" "$(($(stat -c %s "$WORK/snapshot.db") / 1000000))" MB
  report "  As it is stored" "$(($(field "backup/$name" .status.size) / 1000000))" MB
  report "  etcdctl snapshot save" "$(median save)" s
  report "  Our save, before verification" "$(median ours)" s "$(jq -n "2 * $(median save)")"
  report "  The whole command, with its pod and the verification" "$(median whole)" s
  report "  etcdutl snapshot restore" "$(median unpack)" s
  report "  A cold start to Ready" "$(median cold)" s
  report "  Restore to Ready" "$(median restore)" s "$(jq -n "($(median unpack) + 2 * $(median cold)) * 100 | round / 100")"
  report "  Peak memory of our process" "$(jq -s max "$WORK/memory")" MiB 64
}

scenario() {
  install_chart
  restricted_namespace "$NAMESPACE"
  start_s3
  give_secrets
  quietly start demo "$NODE_PORT, backup: {enabled: false, $S3_STORE}"
  secret_file demo-etcd-client tls.crt >"$WORK/etcd.crt"
  secret_file demo-etcd-client tls.key >"$WORK/etcd.key"
  watch_memory &
  fill demo 55 900000
  measure 50
  fill demo 500 900000
  measure 500
  ! grep -q MISSED "$WORK/report" || die "a target was missed"
}
