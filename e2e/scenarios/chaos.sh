# shellcheck shell=bash
# Seeded campaigns of faults on three nodes, against a tenant with three members and two API servers, while a client
# writes. Some faults strike during a backup, a restore, a rotation or an upgrade. SEEDS and FAULTS choose the campaigns.

. "$REPO/e2e/backups.sh"
. "$REPO/e2e/client.sh"
. "$REPO/e2e/faults.sh"
# shellcheck disable=SC2034 # run.sh reads it
NODES=3
OLD_VERSION=$(kubernetes_patch 1.36)
# The cluster's environment is reset, so `prepare` hands the choice on in a file.
CAMPAIGNS=$MATRYOSHKA_CACHE/clusters/$CLUSTER.chaos
OPERATIONS=(back_up restore rotate change_version)
MAX_FAULTS_PER_OPERATION=6
PAUSE_LIMIT=15

prepare() {
  needs_sandbox "it reaches into the pods of every node"
  [[ $OLD_VERSION ]] || skip "its upgrade needs Kubernetes 1.36, which isn't packaged"
  "$REPO/scripts/tools.sh" python
  load_control_plane_images "$OLD_VERSION"
  load_control_plane_images "$KUBE_VERSION"
  echo "${FAULTS:-101} ${SEEDS:-7 8 9}" >"$CAMPAIGNS"
}

# Prints the time and the name of each write that was acknowledged.
writes() { matching ' ok$' "$WORK/demo.answers"; }

count_writes() { writes | wc -l; }

has_new_writes() { (($(count_writes) > $1 + 5)); }

is_whole() {
  prints 'true true true' pods etcd-demo-etcd '.status.containerStatuses[0].ready' &&
    prints '2 2 2' host get deployments -o 'jsonpath={.items[*].status.readyReplicas}' &&
    prints 3 count_nodes_of etcd-demo-etcd && prints 2 count_nodes_of kubeapiserver-demo &&
    prints 'Ready: 3 of 3*' readiness etcd/demo-etcd && prints 'UpToDate: *' condition UpToDate controlplane/demo
}

await_whole() {
  POLL=1 wait_for $((2 * PATIENCE)) is_whole
  eventually has_new_writes "$(count_writes)"
}

# pause_since TIME: the longest time without a write.
pause_since() {
  writes | sort -n | awk -v since="$1" '$1 > since && last && $1 - last > most {most = $1 - last} {last = $1} END {printf "%.1f", most}'
}

# Each line of the file `undone` is a period whose writes a restore was asked to undo.
expect_every_write() {
  # shellcheck disable=SC2016 # for awk
  writes | awk 'FILENAME != "-" {from[NR] = $1; to[NR] = $2; next}
    {for (n in from) if ($1 >= from[n] && $1 <= to[n]) next; print $2}' "$WORK/undone" - | sort >"$WORK/acknowledged"
  eventually list_stored
  expect '' comm -23 "$WORK/acknowledged" "$WORK/stored"
  # Only Secrets are encrypted, so only they show that a rotation has dropped a key too early.
  eventually prints kept within demo get secret sealed -o 'go-template={{.data.word | base64decode}}'
}

list_stored() { within demo get configmaps --no-headers | cut -d' ' -f1 | sort >"$WORK/stored"; }

# operation SPEC_FIELDS
operation() {
  AWAITED=$(host create -o name -f - <<<"{apiVersion: matryoshka.onmetal.de/v1alpha1, kind: ControlPlaneOperation,
    metadata: {generateName: chaos-}, spec: {controlPlane: demo, $1}}")
}

# Each of the next four starts its work, and sets AWAITED to the object that is ready once that has succeeded.
back_up() {
  AWAITED=backup/chaos-$seed-$number
  backup "${AWAITED#*/}" demo
}

restore() {
  UNDONE_FROM=$EPOCHREALTIME
  back_up
  await_ready "$AWAITED"
  restore_from "${AWAITED#*/}"
}

# restore_from BACKUP
restore_from() {
  expect_every_write
  eventually note demo "undone-$seed-$number"
  operation "type: Restore, backup: $1"
}

rotate() { operation 'type: Rotate'; }

# Upgrades, or else goes back by the backup that the last upgrade took.
change_version() {
  if [[ $(field controlplane/demo .spec.version) == "$OLD_VERSION" ]]; then
    UPGRADED_AT=$EPOCHREALTIME
    patch controlplane/demo "spec: {version: $KUBE_VERSION}"
    eventually prints '?*' field controlplane/demo '.status.operations[*].name'
    AWAITED=hcpo/$(field controlplane/demo '.status.operations[0].name')
    eventually host get "$AWAITED"
  else
    UNDONE_FROM=$UPGRADED_AT
    patch controlplane/demo "spec: {version: $OLD_VERSION}"
    restore_from "$(host get backups -l matryoshka.onmetal.de/cause=upgrade --sort-by .metadata.creationTimestamp -o 'jsonpath={.items[-1].metadata.name}')"
  fi
}

stage() { field "$AWAITED" '.status.phase} {.status.stage'; }

has_ended() { prints 'Ready: *' readiness "$AWAITED" || prints '@(Failed|Cancelled|Skipped) *' stage; }

# has_moved_on STAGE DEADLINE
has_moved_on() { [[ $(stage) != "$1" || $EPOCHSECONDS -ge $2 ]] || has_ended; }

faults_during() {
  local DURING=$1 UNDONE_FROM='' started=$SECONDS last=$((number + MAX_FAULTS_PER_OPERATION)) at MISSED
  "$DURING"
  # Each fault meets the next stage, or the same one if that is long.
  while ((number < last)) && ! has_ended 2>/dev/null; do
    at=$(stage) MISSED=
    choose kill_member{,} kill_component{,} kill_job{,,} kill_the_operator{,} kill_backup_store partition_member restart_host_api \
      delete_owned delete_leaf delete_vital restart_node cut_off_node
    fault=$CHOSEN
    "$fault"
    [[ ! $MISSED ]] || continue
    step "$((++number)): $fault $CHOSEN, during $DURING $at"
    POLL=0.5 wait_for "$PATIENCE" has_moved_on "$at" $((EPOCHSECONDS + 10 + RANDOM % 50))
  done
  POLL=1 wait_for $((3 * PATIENCE)) has_ended
  expect 'Ready: *' readiness "$AWAITED"
  await_whole
  expect "v$(field controlplane/demo .spec.version)" field controlplane/demo .status.version
  if [[ $UNDONE_FROM ]]; then
    # No API server ran when the restore loaded its data, so each later write must be there.
    echo "$UNDONE_FROM $(date +%s -d "$(field configmap/demo-record '.data.record\.json' | jq -r '.lastRestore[1]')")" >>"$WORK/undone"
    expect '' notes demo
  fi
  [[ $DURING != rotate ]] || { expect "!($keys)" root_keys demo && keys=$(root_keys demo); }
  echo "during_$DURING $(pause_since $((EPOCHSECONDS - SECONDS + started))) $((SECONDS - started))" >>"$WORK/faults"
  step "  $DURING has succeeded, after $((SECONDS - started)) s"
}

one_fault() {
  local DURING='' started=$EPOCHREALTIME
  choose kill_member{,,} kill_component{,,} kill_the_operator partition_member{,} restart_host_api delete_owned{,,} delete_leaf{,,} \
    delete_vital cut_off_node restart_node replace_node
  fault=$CHOSEN
  "$fault"
  await_whole
  echo "$fault $(pause_since "$started") $((EPOCHSECONDS - ${started%.*}))" >>"$WORK/faults"
  step "$((++number)): $(tail -1 "$WORK/faults" | awk -v chosen="$CHOSEN" '{print $1, chosen ": paused " $2 " s, whole after " $3 " s"}')"
}

# Every twelfth round is an operation, and they take turns.
campaign() {
  local number=0 round=0 fault
  step "seed $seed"
  RANDOM=$seed
  while ((number < faults)); do
    if ((++round % 12 == 6)); then faults_during "${OPERATIONS[operations++ % ${#OPERATIONS[@]}]}"; else one_fault; fi
  done
  expect_every_write
  expect "$keys" root_keys demo
  step "all $(wc -l <"$WORK/acknowledged") acknowledged writes that no restore undid are there"
}

scenario() {
  local keys faults seeds seed operations=0
  shopt -s extglob
  read -r faults seeds <"$CAMPAIGNS"
  install_chart
  restricted_namespace "$NAMESPACE"
  control_plane demo "version: $OLD_VERSION, replicas: 2, etcd: {managed: {replicas: 3}}, rotation: {tokenOverlap: 0s}, $NODE_PORT"
  eventually is_whole
  keys=$(root_keys demo)
  : >"$WORK/undone"
  within demo create secret generic sealed --from-literal word=kept >/dev/null
  start_client demo 5
  for seed in $seeds; do campaign; done

  awk '{count[$1]++; if ($2 > pause[$1]) pause[$1] = $2; if ($3 > whole[$1]) whole[$1] = $3}
    END {for (each in count) printf "%-22s %3d times; longest pause %5.1f s; whole within %3d s\n", each, count[each], pause[each], whole[each]}' "$WORK/faults" | sort
  # shellcheck disable=SC2016 # for awk
  expect '' awk -v limit=$PAUSE_LIMIT '$1 !~ /^(delete_vital|during_)/ && $2 > limit' "$WORK/faults"
}
