#!/usr/bin/env bash
# A local cluster with the chart and one hosted control plane.
#   demo.sh up | down | matryoshka ARGUMENT... | host ARGUMENT... | tenant ARGUMENT... | shell
# `host` and `tenant` are kubectl for the two clusters.
set -euo pipefail
. "$(dirname "$0")/../scripts/env.sh"
CLUSTER=demo NAMESPACE=demo WORK=$MATRYOSHKA_CACHE/demo
# A running demo keeps the versions that it started with.
[[ ! -f $WORK/programs ]] || PROGRAMS=$(cat "$WORK/programs")
PROGRAMS_FALLBACK=packaged
. "$REPO/scripts/versions.sh"
. "$REPO/e2e/provider.sh"
. "$REPO/e2e/steps.sh"

tenant() { matryoshka connect demo -- kubectl "$@"; }

shell() { PATH=$(dirname "$CLI"):$PATH bash --norc; }

show() {
  printf '\n$ e2e/demo.sh %s\n' "$*"
  "$@"
}

create() {
  step "Installing the chart"
  install_chart --set replicas=1
  restricted_namespace "$NAMESPACE"
  kubectl config set-context --current --namespace "$NAMESPACE" >/dev/null
  cd "$WORK"
  example_file control-plane.yaml >demo.yaml
  printf '\n$ cat demo.yaml\n%s\n' "$(cat demo.yaml)"
  show host apply -f demo.yaml
  show host wait --for condition=Ready controlplane/demo --timeout 5m
  show matryoshka status demo
  show tenant get namespaces
  cat <<END

Carry on:
  e2e/demo.sh tenant create deployment web --image=nginx   # kubectl for the hosted control plane
  e2e/demo.sh host scale controlplane demo --replicas=2    # kubectl for the cluster that hosts it
  e2e/demo.sh matryoshka create second --version $KUBE_VERSION    # the command line
  e2e/demo.sh shell                                        # a shell with all of these, and helm
Stop, and remove everything:
  make demo-down
END
}

if [[ ${1:-} == --inside ]]; then
  "${@:2}"
  exit
fi

case ${1:-} in
  up)
    cluster_is_up || { echo "Starting a cluster ($E2E_PROVIDER)"; cluster_up "${E2E_NODES:-1}"; }
    load_operator_image
    load_control_plane_images "$KUBE_VERSION"
    mkdir -p "$WORK"
    echo "$PROGRAMS" >"$WORK/programs"
    in_cluster "$REPO/e2e/demo.sh" --inside create
    ;;
  down)
    cluster_down
    rm -rf "$WORK" 2>/dev/null || as_root rm -rf "$WORK"
    ;;
  matryoshka | host | tenant | shell)
    cluster_is_up || die "the demo is not running; start it with: make demo"
    in_cluster "$REPO/e2e/demo.sh" --inside "$@"
    ;;
  *) die "usage: e2e/demo.sh up | down | matryoshka ARGUMENT... | host ARGUMENT... | tenant ARGUMENT... | shell" ;;
esac
