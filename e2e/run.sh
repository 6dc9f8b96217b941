#!/usr/bin/env bash
# Runs the named scenarios, or all, on a new cluster. With KEEP=1 the cluster stays, and is used again.
#
# A scenario is a file in e2e/scenarios with two functions. `prepare` runs outside the cluster, where
# there is a network. `scenario` runs inside, in a namespace of its own. Either may call `skip`.
# The cluster has as many nodes as the file's NODES says, or else E2E_NODES, or else one. It is removed after a scenario that
# sets REMOVES_CLUSTER, because that one leaves other projects' controllers in it.
set -euo pipefail
. "$(dirname "$0")/../scripts/env.sh"
. "$REPO/scripts/versions.sh"
CLUSTER=e2e
. "$REPO/e2e/provider.sh"
SCENARIOS=$REPO/e2e/scenarios
ARTIFACTS=$REPO/e2e/artifacts
SKIP=77

# The benchmarks and the conformance suite are written as scenarios are, and run only by name.
file_of() { find "$REPO"/e2e/{scenarios,benchmarks,conformance} -name "$1.sh"; }

# shellcheck source=/dev/null
load() { . "$(file_of "$1")"; }

# skip WHY: ends the scenario, which then counts as skipped.
skip() {
  skipped "$*"
  exit $SKIP
}

# needs_sandbox WHY
needs_sandbox() { [[ $E2E_PROVIDER == namespace ]] || skip "$1"; }

# needs_counterpart PROJECT: another project's programs, which docs/testing.md lists.
needs_counterpart() {
  needs_sandbox "it runs $1 in the namespace cluster"
  [[ -d ${MATRYOSHKA_COUNTERPARTS:-/nowhere}/$1 ]] || skip "MATRYOSHKA_COUNTERPARTS names no directory with $1"
}

# needs_node WHY: for `prepare`. The scenario then shares the first node's network and processes, and finds its files in NODE_ROOT.
needs_node() { use_node_network || skip "$1, which needs Docker to run on this machine's own Linux"; }
# shellcheck disable=SC2034 # for the scenarios
NODE_ROOT=/proc/1/root

# ensure_cluster NODES: replaces a cluster that has another number of them.
ensure_cluster() {
  if cluster_is_up && (($(in_cluster kubectl get nodes -o name | wc -l) == ($1 > 1 ? $1 + 1 : 1))); then return; fi
  echo "Starting a cluster ($E2E_PROVIDER, Kubernetes $KUBE_VERSION, nodes: $1)"
  cluster_up "$1"
  load_operator_image
}

save_evidence() {
  local namespace pod
  mkdir -p "$1"
  kubectl get events -A --sort-by .metadata.creationTimestamp >"$1/events.txt"
  kubectl get pods,deployments -A -o wide >"$1/pods.txt"
  host get matryoshka,deployments,statefulsets,pods,pvc -o yaml >"$1/objects.yaml"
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
  cd "$REPO" && rm -rf "$WORK"
  ((status == 0 || status == SKIP)) || save_evidence "$ARTIFACTS/$NAMESPACE" 2>/dev/null || true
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

if [[ -z ${KEEP:-} ]]; then
  cluster_down
  trap cluster_down EXIT
elif cluster_is_up; then
  load_operator_image
  in_cluster kubectl --namespace matryoshka-system delete pods --all >/dev/null
fi

passed=0 failed=0 skips=0
for name; do
  printf '\n=== %s\n' "$name"
  rm -rf "${ARTIFACTS:?}/$name"
  # Not in a condition, where a failing command would not end the subshell.
  set +e
  (
    set -e
    load "$name"
    ensure_cluster "${NODES:-${E2E_NODES:-1}}"
    prepare
    in_cluster "$REPO/e2e/run.sh" --inside "$name" "${KEEP:-}"
    [[ ! ${REMOVES_CLUSTER:-} || ${KEEP:-} ]] || cluster_down
  )
  status=$?
  set -e
  case $status in
    0) passed=$((passed + 1)) ;;
    "$SKIP") skips=$((skips + 1)) ;;
    *)
      failed=$((failed + 1))
      mkdir -p "$ARTIFACTS/$name"
      save_node_logs "$ARTIFACTS/$name/node" || true
      echo "FAILED: $name. Logs and events are in e2e/artifacts/$name"
      ;;
  esac
done
printf '\ne2e: %s passed, %s failed, %s skipped\n' "$passed" "$failed" "$skips"
((failed == 0))
