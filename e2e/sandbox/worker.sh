# shellcheck shell=bash
# A tenant's worker: host 2, set up by hand for stock kubeadm, that drops every inbound connection.

worker_exec() { host_exec 2 "$@"; }

worker_down() { host_down 2; }

# worker_up IMAGE...: it knows the names that are in the node's /etc/hosts now.
worker_up() {
  kubeadm_host_up 2 worker 10.245.0.0/24 "$@"
  worker_exec iptables -t mangle -A PREROUTING -i eth0 -m conntrack --ctstate NEW -j DROP
}

# kubeadm_host_up N NAME POD_RANGE IMAGE...: with the kubelet and kubeadm of WORKER_VERSION, or else the newest.
kubeadm_host_up() {
  local number=$1 root=$HOSTS/$1/root version=${WORKER_VERSION:-$KUBE_VERSION}
  make_host "$number" "$2"
  install "$TOOLS/kubernetes-$version"/bin/{kubelet,kubeadm} "$root/usr/bin/"
  configure_containerd "$root" true "$(pause_image "$version")" "$3"
  # The disk is shared with everything else, a collected image can't be pulled again, and the machine has cgroup v1.
  cat >"$root/etc/systemd/system/kubelet.service" <<'END'
[Unit]
After=containerd.service
[Service]
EnvironmentFile=-/var/lib/kubelet/kubeadm-flags.env
ExecStart=/usr/bin/kubelet --config /var/lib/kubelet/config.yaml --kubeconfig /etc/kubernetes/kubelet.conf \
  --bootstrap-kubeconfig /etc/kubernetes/bootstrap-kubelet.conf $KUBELET_KUBEADM_ARGS \
  --image-gc-high-threshold 100 --eviction-hard memory.available<100Mi --fail-cgroupv1=false
Restart=always
RestartSec=1
[Install]
WantedBy=multi-user.target
END
  start_host "$number"
  wait_for 60 host_exec "$number" systemctl is-active containerd
  host_exec "$number" sh -ec "sysctl -qw net.ipv4.ip_forward=1 net.bridge.bridge-nf-call-iptables=1; systemctl enable --quiet kubelet"
  import_images "host_exec $number" "$(pause_image "$version")" "${@:4}"
}

# use_containerd_2 N REGISTRY_URL: with a newer runc, and that registry in place of the public ones.
use_containerd_2() {
  local root=$HOSTS/$1/root registry
  host_exec "$1" systemctl stop containerd
  install "$TOOLS/containerd/bin"/* "$root/usr/bin/"
  install "$TOOLS/sandbox/bin/runc" "$root/usr/sbin/"
  # It needs a newer libseccomp than Debian's, and looks for it at this path.
  install -D {,"$root"}"$TOOLS/sandbox/lib/libseccomp.so.2"
  printf '[plugins."io.containerd.grpc.v1.cri".registry]\n  config_path = "/etc/containerd/certs.d"\n' >>"$root/etc/containerd/config.toml"
  for registry in registry.k8s.io docker.io; do
    printf 'server = "%s"\n' "$2" | install -D /dev/stdin "$root/etc/containerd/certs.d/$registry/hosts.toml"
  done
  host_exec "$1" systemctl start containerd
}
