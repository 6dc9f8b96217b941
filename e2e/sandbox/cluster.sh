#!/usr/bin/env bash
# A real cluster, sealed in namespaces with no way out. It needs root and cgroup v1.
#   cluster.sh NAME up NODES | down | is-up | images REFERENCE... | exec COMMAND...
set -euo pipefail
shopt -s inherit_errexit
SANDBOX=$(cd "$(dirname "$0")" && pwd)
. "$SANDBOX/../../scripts/env.sh"
. "$REPO/scripts/versions.sh"
NAME=$1
CLUSTER_DIRECTORY=$MATRYOSHKA_CACHE/clusters/$NAME
. "$REPO/scripts/pki.sh"
. "$SANDBOX/machine.sh"
. "$SANDBOX/images.sh"
. "$SANDBOX/conformance-images.sh"
. "$SANDBOX/node.sh"
. "$SANDBOX/control-plane.sh"
. "$SANDBOX/volumes.sh"
. "$SANDBOX/load-balancers.sh"
. "$SANDBOX/host.sh"
. "$SANDBOX/worker.sh"
. "$SANDBOX/downloads.sh"

# The environment is reset, so that no proxy setting leaks in.
enter() {
  local pid
  pid=$(machine_pid "$CLUSTER_DIRECTORY") || die "the cluster \"$NAME\" is not running"
  join_cgroups "$CLUSTER_DIRECTORY"
  exec nsenter -t "$pid" --net --mount --pid --uts --ipc --cgroup env -i -C "$PWD" \
    PATH="$TOOLS/kubernetes-$KUBE_VERSION/bin:$TOOLS/clients/bin:$TOOLS/sandbox/bin:/usr/sbin:/usr/bin:/sbin:/bin" \
    HOME="$CLUSTER_DIRECTORY/home" KUBECONFIG="$PKI/admin.conf" TERM="${TERM:-dumb}" \
    MATRYOSHKA_CACHE="$MATRYOSHKA_CACHE" CARGO_TARGET_DIR="$TARGET" PROGRAMS="$PROGRAMS" "$@"
}

case $2 in
  up)
    [[ -d /sys/fs/cgroup/memory ]] || die "the namespace cluster needs cgroup v1; install Docker, and kind is used"
    [[ $3 == [1-9] ]] || die "the namespace cluster has 1 to 9 nodes, not \"$3\""
    machine_stop "$CLUSTER_DIRECTORY"
    mkdir -p "$CLUSTER_DIRECTORY"
    gcc -Os -static -o "$CLUSTER_DIRECTORY/pause" "$SANDBOX/pause.c"
    machine_start "$CLUSTER_DIRECTORY" "$SANDBOX/cluster.sh" "$NAME" inside boot host
    (POLL=0.05 wait_for 30 test -e "/proc/$(machine_pid "$CLUSTER_DIRECTORY")/root/run/booted") ||
      die "the machine didn't boot: $(cat "$CLUSTER_DIRECTORY/init.log")"
    enter "$SANDBOX/cluster.sh" "$NAME" inside start_cluster "$3"
    ;;
  down) machine_stop "$CLUSTER_DIRECTORY" ;;
  is-up) machine_pid "$CLUSTER_DIRECTORY" >/dev/null ;;
  images) enter "$SANDBOX/cluster.sh" "$NAME" inside provide_images "${@:3}" ;;
  exec) enter "${@:3}" ;;
  inside) "${@:3}" ;;
  *) die "unknown command: $2" ;;
esac
