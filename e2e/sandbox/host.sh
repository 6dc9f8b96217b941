# shellcheck shell=bash
# Debian hosts under systemd, with sshd. Each is a machine inside the node's, and so ends with it. Host N has the address
# 10.250.0.N. Call these from inside the cluster.

HOSTS=$CLUSTER_DIRECTORY/hosts

# host_exec N COMMAND...
host_exec() {
  nsenter -t "$(machine_pid "$HOSTS/$1")" --all "${WITHOUT_MACHINE_CAPABILITIES[@]}" env -i PATH=/usr/local/bin:/usr/sbin:/usr/bin "${@:2}"
}

host_down() { machine_stop "$HOSTS/$1"; }

# make_host N NAME
make_host() {
  local root=$HOSTS/$1/root unit
  host_down "$1"
  mkdir -p "$HOSTS/$1"
  cp -a "$TOOLS/worker" "$root" # a copy, as containerd's overlays can't sit on an overlay
  echo "$2" >"$root/etc/hostname"
  { cat /etc/hosts; echo "10.250.0.$1 $2"; } >"$root/etc/hosts"
  # Nothing answers there, but CoreDNS won't start without a name server.
  rm -f "$root/etc/resolv.conf"
  echo "nameserver $NODE_IP" >"$root/etc/resolv.conf"
  # These would act on the shared kernel or disk, or look for a network.
  for unit in systemd-{sysctl,binfmt,pstore,random-seed,modules-load,repart,remount-fs}.service \
    proc-sys-fs-binfmt_misc.{automount,mount} sys-kernel-{config,debug,tracing}.mount sys-fs-fuse-connections.mount \
    dev-hugepages.mount systemd-journald-audit.socket {fstrim,e2scrub_all,apt-daily,apt-daily-upgrade}.timer \
    e2scrub_reap.service getty.target; do
    ln -sf /dev/null "$root/etc/systemd/system/$unit"
  done
  # cloud-init runs only by hand, and never looks for a metadata service.
  ln -sf /dev/null "$root/etc/systemd/system/cloud-init.target"
  echo 'datasource_list: [NoCloud]' >"$root/etc/cloud/cloud.cfg.d/99-sandbox.cfg"
  touch "$root/etc/cloud/cloud-init.disabled"
  rm "$root"/etc/ssh/ssh_host_*
  ssh-keygen -A -f "$root" >/dev/null
}

# PID 1: it moves to the host's root, with a /dev of its own, and becomes systemd.
boot_host() {
  local root=$HOSTS/$1/root
  mount --bind "$root" "$root"
  mount -t tmpfs -o mode=755 tmpfs "$root/run"
  mount -t tmpfs -o mode=755 tmpfs "$root/dev"
  cp -a /dev/{null,zero,full,random,urandom,tty} "$root/dev/"
  ln -s null "$root/dev/kmsg" # the kubelet must be able to open it
  mkdir "$root/dev/pts" "$root/.old"
  mount -t devpts -o newinstance,ptmxmode=666 devpts "$root/dev/pts"
  ln -s pts/ptmx "$root/dev/ptmx"
  mount_kernel_filesystems "$root"
  cd "$root" || exit
  pivot_root . .old
  hash -r
  umount -l /.old
  mount --make-rshared /
  exec "${WITHOUT_MACHINE_CAPABILITIES[@]}" env -i container=sandbox /lib/systemd/systemd
}

start_host() {
  machine_start "$HOSTS/$1" "$SANDBOX/cluster.sh" "$NAME" inside boot_host "$1"
  wait_for 60 host_exec "$1" systemctl is-active ssh
  # The kernel takes a moment to remove an earlier host's link.
  wait_for 60 ip link add "host$1" up master lan0 type veth peer name eth0 netns "$(machine_pid "$HOSTS/$1")"
  host_exec "$1" sh -ec "ip address add 10.250.0.$1/24 dev eth0; ip link set eth0 up; ip route add default via $NODE_IP"
}

# bare_host_up N: with no container runtime and nothing of Kubernetes.
bare_host_up() {
  make_host "$1" "host-$1"
  chroot "$HOSTS/$1/root" dpkg --purge containerd runc containernetworking-plugins >/dev/null 2>&1
  start_host "$1"
}

# equipped_host_up N VERSION: with Debian's containerd as it comes, and that kubelet and kubeadm.
equipped_host_up() {
  make_host "$1" "host-$1"
  install "$TOOLS/kubernetes-$2"/bin/{kubelet,kubeadm} "$HOSTS/$1/root/usr/bin/"
  start_host "$1"
}

# run_cloud_init N HOSTNAME <USER_DATA: as in a first boot. It leaves the data, with its template expanded, in /tmp/rendered.
run_cloud_init() {
  local seed=/var/lib/cloud/seed/nocloud
  host_exec "$1" install -D /dev/stdin $seed/user-data
  echo "{instance-id: one, local-hostname: $2}" >"$HOSTS/$1/root$seed/meta-data"
  echo '{network: {config: disabled}, locale: false, resize_rootfs: false, growpart: {mode: "off"}}' \
    >"$HOSTS/$1/root/etc/cloud/cloud.cfg.d/99-container.cfg"
  host_exec "$1" sh -ec "cloud-init init --local; cloud-init init; cloud-init modules --mode config; cloud-init modules --mode final
    cloud-init devel render $seed/user-data | grep -v '^## template' >/tmp/rendered"
}
