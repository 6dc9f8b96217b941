#!/usr/bin/env bash
# Runs the named scenarios, or all, on a new cluster. With KEEP=1 the cluster stays, and is used again.
#
# A scenario is a file in e2e/scenarios with two functions. `prepare` runs outside the cluster, where
# there is a network, and returns 77 to skip. `scenario` runs inside, in a namespace of its own.
set -euo pipefail
. "$(dirname "$0")/../scripts/env.sh"
SCENARIOS=$REPO/e2e/scenarios
ARTIFACTS=$REPO/e2e/artifacts
SKIP=77

# A benchmark is written as a scenario is, and runs only by name.
file_of() { if [[ -f $SCENARIOS/$1.sh ]]; then echo "$SCENARIOS/$1.sh"; else echo "$REPO/e2e/benchmarks/$1.sh"; fi; }

# shellcheck source=/dev/null
load() { . "$(file_of "$1")"; }

# needs_sandbox WHY: for `prepare`.
needs_sandbox() { [[ $E2E_PROVIDER == namespace ]] || { skipped "$name: $1"; return $SKIP; }; }

save_evidence() {
  local namespace pod
  mkdir -p "$1"
  kubectl get events -A --sort-by .metadata.creationTimestamp >"$1/events.txt"
  kubectl get pods,deployments -A -o wide >"$1/pods.txt"
  host get matryoshka,backups,deployments,statefulsets,pods,pvc -o yaml >"$1/objects.yaml"
  for namespace in "$NAMESPACE" matryoshka-system; do
    for pod in $(kubectl --namespace "$namespace" get pods -o name); do
      kubectl --namespace "$namespace" logs "$pod" --all-containers --prefix >"$1/${pod#*/}.log"
      kubectl --namespace "$namespace" logs "$pod" --all-containers --previous >>"$1/${pod#*/}.log"
    done
  done
}

# A scenario that starts more than its namespace holds defines its own.
clean_up() { :; }

remove_namespace() {
  clean_up
  kubectl delete namespace "$NAMESPACE" --ignore-not-found --timeout "${PATIENCE}s" >/dev/null
}

finish_scenario() {
  local status=$?
  # shellcheck disable=SC2046 # a list of process ids
  kill $(jobs -p) 2>/dev/null || true
  rm -rf "$WORK"
  ((status == 0)) || save_evidence "$ARTIFACTS/$NAMESPACE" 2>/dev/null || true
  # A failure stays to be looked at if the cluster does. Otherwise, that deletion ends is part of every scenario.
  [[ $status != 0 && $KEEP ]] || remove_namespace || status=1
  exit "$status"
}

if [[ ${1:-} == --inside ]]; then
  NAMESPACE=$2 KEEP=$3 WORK=$(mktemp -d)
  . "$REPO/e2e/steps.sh"
  . "$REPO/e2e/writer.sh"
  . "$REPO/e2e/outside.sh"
  . "$REPO/e2e/leaks.sh"
  load "$NAMESPACE"
  remove_namespace
  # `prepare` may run a part of its own first, which leaves everything as it is.
  [[ ! ${4:-} ]] || { trap 'kill $(jobs -p) 2>/dev/null || true' EXIT; "$4"; exit; }
  trap finish_scenario EXIT
  scenario
  expect_no_leak
  exit
fi

ALL=$(cd "$SCENARIOS" && for file in *.sh; do printf '%s ' "${file%.sh}"; done)
# shellcheck disable=SC2086 # a list of words
(($#)) || set -- $ALL
for name; do [[ -f $(file_of "$name") ]] || die "there is no scenario \"$name\"; choose from $ALL"; done

CLUSTER=e2e
. "$REPO/e2e/provider.sh"
[[ ${KEEP:-} ]] || trap cluster_down EXIT
if [[ -z ${KEEP:-} ]] || ! cluster_is_up; then
  echo "Starting a cluster ($E2E_PROVIDER)"
  cluster_up
fi
load_operator_image
[[ -z ${KEEP:-} ]] || in_cluster kubectl --namespace matryoshka-system delete pods --all >/dev/null

passed=0 failed=0 skips=0
for name; do
  printf '\n=== %s\n' "$name"
  rm -rf "${ARTIFACTS:?}/$name"
  # Not in a condition, where a failing command would not end the subshell.
  set +e
  (
    set -e
    load "$name"
    prepare
    in_cluster "$REPO/e2e/run.sh" --inside "$name" "${KEEP:-}"
  )
  status=$?
  set -e
  case $status in
    0) passed=$((passed + 1)) ;;
    "$SKIP") skips=$((skips + 1)) ;;
    *)
      failed=$((failed + 1))
      mkdir -p "$ARTIFACTS/$name"
      save_node_logs "$ARTIFACTS/$name/node"
      echo "FAILED: $name. Logs and events are in e2e/artifacts/$name"
      ;;
  esac
done
printf '\ne2e: %s passed, %s failed, %s skipped\n' "$passed" "$failed" "$skips"
((failed == 0))
