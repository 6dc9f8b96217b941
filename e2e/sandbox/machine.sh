# shellcheck shell=bash
# A machine is a process tree in its own network, mount, PID, UTS, IPC and cgroup namespaces, with
# its files in one directory. Killing its PID 1 ends its processes, mounts and interfaces.

# A machine shares the kernel, so nothing in it may set the clock, load a module or reboot.
# shellcheck disable=SC2034,SC2054 # for the kinds of machine; one argument has commas
WITHOUT_MACHINE_CAPABILITIES=(setpriv --bounding-set -sys_time,-sys_module,-sys_boot)

start_time() { sed 's/.*) //' "/proc/$1/stat" 2>/dev/null | cut -d' ' -f20; }

# machine_pid DIRECTORY: its PID 1 as seen from here. The start time guards against reuse of the PID.
machine_pid() {
  local pid started
  [[ -f $1/pid ]] && read -r pid started <"$1/pid" && [[ $(start_time "$pid") == "$started" ]] && echo "$pid"
}

machine_is_gone() { ! machine_pid "$1"; }

# One child of the caller's cgroup per hierarchy, so that the caller's limits still apply.
make_cgroups() {
  local controller path parent child
  while IFS=: read -r _ controller path; do
    controller=${controller#name=}
    parent=/sys/fs/cgroup/${controller:-unified}${path%/}
    child=$parent/matryoshka-$(cksum <<<"$1" | cut -d' ' -f1)
    mkdir -p "$child"
    if [[ $controller == cpuset ]]; then # a new one is empty, and refuses tasks
      cat "$parent/cpuset.cpus" >"$child/cpuset.cpus"
      cat "$parent/cpuset.mems" >"$child/cpuset.mems"
    fi
    echo "$child"
  done </proc/self/cgroup >"$1/cgroups"
}

join_cgroups() {
  local cgroup
  while read -r cgroup; do echo "$BASHPID" >"$cgroup/cgroup.procs"; done <"$1/cgroups"
}

remove_cgroups() {
  local cgroup
  while read -r cgroup; do
    [[ ! -d $cgroup ]] || find "$cgroup" -depth -type d -delete || return
  done <"$1/cgroups"
}

# machine_start DIRECTORY COMMAND...: runs COMMAND as PID 1 of a new machine.
machine_start() {
  local directory=$1 parent pid
  shift
  make_cgroups "$directory"
  (
    join_cgroups "$directory"
    exec setsid unshare --net --mount --pid --uts --ipc --cgroup --fork --kill-child "$@"
  ) </dev/null >"$directory/init.log" 2>&1 &
  parent=$!
  POLL=0.02 wait_for 30 pgrep -P "$parent"
  pid=$(pgrep -P "$parent")
  echo "$pid $(start_time "$pid")" >"$directory/pid"
}

# machine_kill DIRECTORY: ends it, and keeps its files.
machine_kill() {
  local pid cgroup
  if pid=$(machine_pid "$1"); then
    kill -KILL "$pid"
    # runc freezes a container while it changes its cgroup, and a frozen process can't die.
    while read -r cgroup; do
      find "$cgroup" -name freezer.state -exec sh -c 'echo THAWED >"$0"' {} \; 2>/dev/null || true
    done <"$1/cgroups"
    POLL=0.05 wait_for 120 machine_is_gone "$1"
  fi
  [[ ! -f $1/cgroups ]] || wait_for 60 remove_cgroups "$1"
}

machine_stop() {
  machine_kill "$1"
  rm -rf --one-file-system "${1:?}"
}

# mount_kernel_filesystems ROOT: /proc and /sys for a new machine. It sees only its own cgroups, and can
# write no sysctl but those under net/, which belong to its namespace.
mount_kernel_filesystems() {
  local root=${1%/} controller directory setting copy
  mount -t proc proc "$root/proc"
  mount -t sysfs -o ro sysfs "$root/sys"
  mount -t tmpfs -o mode=755 tmpfs "$root/sys/fs/cgroup"
  while IFS=: read -r _ controller _; do
    directory=${controller#name=}
    directory=$root/sys/fs/cgroup/${directory:-unified}
    mkdir "$directory"
    if [[ $controller ]]; then
      mount -t cgroup -o "$controller" cgroup "$directory"
    else
      mount -t cgroup2 cgroup2 "$directory"
    fi
  done <"$root/proc/self/cgroup"

  mount --bind "$root/proc/sys" "$root/proc/sys"
  mount --bind "$root/proc/sys/net" "$root/proc/sys/net"
  mount -o remount,bind,ro "$root/proc/sys"
  for directory in "$root"/proc/{bus,fs,irq,sysrq-trigger}; do
    [[ ! -e $directory ]] || mount --bind -o ro "$directory" "$directory"
  done
  # The kubelet insists on these machine-wide values, so it is shown copies that hold them.
  mkdir -p "$root/run/sysctl"
  for setting in vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1 \
    kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000; do
    copy=$root/run/sysctl/${setting//\//.}
    echo "${setting#*=}" >"$copy"
    mount --bind "$copy" "$root/proc/sys/${setting%=*}"
  done
}
