# shellcheck shell=bash
# A tenant's worker: Debian under systemd, with stock kubeadm, that drops every inbound connection. It is a machine
# inside the node's, and so ends with it. Call these from inside the cluster.

WORKER=$NODE/worker
WORKER_IP=10.250.0.2

worker_exec() { nsenter -t "$(machine_pid "$WORKER")" --all env -i PATH=/usr/sbin:/usr/bin "$@"; }

make_worker_root() {
  local root=$WORKER/root unit
  mkdir -p "$WORKER"
  cp -a "$TOOLS/worker" "$root" # a copy, as containerd's overlays can't sit on an overlay
  install "$TOOLS/kubernetes-$KUBE_VERSION"/bin/{kubelet,kubeadm} "$root/usr/bin/"
  echo worker >"$root/etc/hostname"
  { cat /etc/hosts; echo "$WORKER_IP worker"; } >"$root/etc/hosts"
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
  configure_containerd "$root" true 10.245.0.0/24
  # The disk is shared with everything else, and a collected image can't be pulled again.
  cat >"$root/etc/systemd/system/kubelet.service" <<'END'
[Unit]
After=containerd.service
[Service]
EnvironmentFile=-/var/lib/kubelet/kubeadm-flags.env
ExecStart=/usr/bin/kubelet --config /var/lib/kubelet/config.yaml --kubeconfig /etc/kubernetes/kubelet.conf \
  --bootstrap-kubeconfig /etc/kubernetes/bootstrap-kubelet.conf $KUBELET_KUBEADM_ARGS \
  --image-gc-high-threshold 100 --eviction-hard memory.available<100Mi
Restart=always
RestartSec=1
[Install]
WantedBy=multi-user.target
END
}

# PID 1: it moves to the worker's root, with a /dev of its own, and becomes systemd.
boot_worker() {
  local root=$WORKER/root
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
  exec setpriv --bounding-set -sys_time,-sys_module,-sys_boot env -i container=sandbox /lib/systemd/systemd
}

worker_down() { machine_stop "$WORKER"; }

# worker_up IMAGE...: it knows the names that are in the node's /etc/hosts now.
worker_up() {
  worker_down
  make_worker_root
  machine_start "$WORKER" "$SANDBOX/cluster.sh" "$NAME" inside boot_worker
  wait_for 60 worker_exec systemctl is-active containerd
  # The kernel takes a moment to remove an earlier worker's link.
  wait_for 60 ip link add worker0 up master lan0 type veth peer name eth0 netns "$(machine_pid "$WORKER")"
  worker_exec sh -ec "
    ip address add $WORKER_IP/24 dev eth0
    ip link set eth0 up
    ip route add default via $NODE_IP
    sysctl -qw net.ipv4.ip_forward=1 net.bridge.bridge-nf-call-iptables=1
    iptables -t mangle -A PREROUTING -i eth0 -m conntrack --ctstate NEW -j DROP
    systemctl enable --quiet kubelet"
  # shellcheck disable=SC2329 # provide_images calls it
  ctr() { worker_exec ctr "$@"; }
  provide_images registry.k8s.io/pause:3.10.1 "$@"
}
