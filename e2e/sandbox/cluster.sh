#!/usr/bin/env bash
# A real single-node cluster, sealed in namespaces with no way out. It needs root and cgroup v1.
#   cluster.sh NAME up | down | is-up | images REFERENCE... | exec COMMAND...
set -euo pipefail
shopt -s inherit_errexit
SANDBOX=$(cd "$(dirname "$0")" && pwd)
. "$SANDBOX/../../scripts/env.sh"
NAME=$1
NODE=$MATRYOSHKA_CACHE/clusters/$NAME
. "$REPO/scripts/pki.sh"
. "$SANDBOX/machine.sh"
. "$SANDBOX/images.sh"
. "$SANDBOX/node.sh"
. "$SANDBOX/volumes.sh"
. "$SANDBOX/host.sh"
. "$SANDBOX/worker.sh"
. "$SANDBOX/downloads.sh"

# The environment is reset, so that no proxy setting leaks in.
enter() {
  local pid
  pid=$(machine_pid "$NODE") || die "the cluster \"$NAME\" is not running"
  join_cgroups "$NODE"
  exec nsenter -t "$pid" --net --mount --pid --uts --ipc --cgroup env -i -C "$PWD" \
    PATH="$TOOLS/clients/bin:$TOOLS/kubernetes-$KUBE_VERSION/bin:$TOOLS/sandbox/bin:/usr/sbin:/usr/bin:/sbin:/bin" \
    HOME="$NODE/home" KUBECONFIG="$PKI/admin.conf" TERM="${TERM:-dumb}" \
    MATRYOSHKA_CACHE="$MATRYOSHKA_CACHE" CARGO_TARGET_DIR="$TARGET" "$@"
}

case $2 in
  up)
    [[ -d /sys/fs/cgroup/memory ]] || die "the namespace cluster needs cgroup v1; install Docker, and kind is used"
    machine_stop "$NODE"
    mkdir -p "$NODE"
    gcc -Os -static -o "$NODE/pause" "$SANDBOX/pause.c"
    machine_start "$NODE" "$SANDBOX/cluster.sh" "$NAME" inside boot
    (POLL=0.05 wait_for 30 test -e "$NODE/booted") || die "the machine didn't boot: $(cat "$NODE/init.log")"
    enter "$SANDBOX/cluster.sh" "$NAME" inside start_kubernetes
    ;;
  down) machine_stop "$NODE" ;;
  is-up) machine_pid "$NODE" >/dev/null ;;
  images) enter "$SANDBOX/cluster.sh" "$NAME" inside provide_images "${@:3}" ;;
  exec) enter "${@:3}" ;;
  inside) "${@:3}" ;;
  *) die "unknown command: $2" ;;
esac
