# Installs only the packages and kernel settings that a node needs. The firewall is not changed.

# need COMMAND DEBIAN_PACKAGE RHEL_PACKAGE
need() { has "$1" || if has apt-get; then missing+=("$2"); else missing+=("$3"); fi; }

step() {
  local missing=() module setting
  need curl curl curl
  need tar tar tar
  need gzip gzip gzip
  need ip iproute2 iproute
  need iptables iptables iptables
  need conntrack conntrack conntrack-tools
  [[ -d /proc/sys/net/bridge ]] || need modprobe kmod kmod
  if ((${#missing[@]})) && has apt-get; then
    apt-get update -qq
    DEBIAN_FRONTEND=noninteractive apt-get -o DPkg::Lock::Timeout=300 install -y -qq --no-install-recommends ca-certificates "${missing[@]}"
  elif ((${#missing[@]})); then
    "$(command -v dnf || echo yum)" install -y -q "${missing[@]}"
  fi

  printf '%s\n' "${modules[@]}" | put /etc/modules-load.d/matryoshka.conf 644
  # A built-in module can't be loaded. A missing module causes an error below, or in kube-proxy's log.
  for module in "${modules[@]}"; do modprobe "$module" 2>/dev/null || true; done
  printf '%s = 1\n' "${settings[@]}" | put /etc/sysctl.d/90-matryoshka.conf 644
  for setting in "${settings[@]}"; do echo 1 >"/proc/sys/${setting//.//}"; done
}
