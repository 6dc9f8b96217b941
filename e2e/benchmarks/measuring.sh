# shellcheck shell=bash
# shellcheck disable=SC2034 # the benchmarks read the variables
# What the benchmarks of starts share. A series is a file of numbers.

# For work that nothing signals the end of, such as the kubelet's clearing up.
SETTLE=3

milliseconds() { echo $((${EPOCHREALTIME/./} / 1000)); }

# note SERIES [VALUE]: by default, the time since STARTED.
note() { echo "${2-$(($(milliseconds) - STARTED))}" >>"$WORK/$1.series"; }

median() { jq -s 'sort | (.[length / 2 | floor] + .[(length - 1) / 2 | floor]) / 2' "$WORK/$1.series"; }

running_pods() { kubectl --namespace "$1" get pods -o json | jq '.items[] | select(.metadata.deletionTimestamp | not).metadata.name'; }

latest() {
  local series
  for series; do printf '%s %s  ' "$series" "$(tail -n 1 "$WORK/$series.series")"; done
}

seconds() { jq -n "$(median "$1") / 100 | round / 10"; }

# compare TITLE SERIES LIMIT
compare() {
  local ratio verdict=holds
  ratio=$(jq -n "$(median "ours-$2") / $(median "baseline-$2")")
  [[ $(jq -n "$ratio <= $3") == true ]] || verdict=MISSED HAS_MISSED=true
  printf '%-40s %5s s  baseline %5s s  ratio %.2f  at most %s: %s\n' "$1" "$(seconds "ours-$2")" "$(seconds "baseline-$2")" \
    "$ratio" "$3" $verdict
}

clear_namespace() {
  local containers id
  containers=$(kubectl --namespace "$1" get pods -o 'jsonpath={..containerID}')
  kubectl --namespace "$1" delete controlplanes,deployments,statefulsets --all --cascade=foreground --wait=false >/dev/null
  eventually prints '' running_pods "$1"
  # They would take up to 40 s to drain.
  for id in $containers; do ctr --namespace k8s.io tasks kill --signal KILL "${id#containerd://}" 2>/dev/null || true; done
  kubectl delete namespace "$1" --timeout 2m >/dev/null
}
