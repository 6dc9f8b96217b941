# Installs only the packages and kernel settings that a node needs. The firewall is not changed.

# need COMMAND DEBIAN_PACKAGE RHEL_PACKAGE
need() { has "$1" || if has apt-get; then missing+=("$2"); else missing+=("$3"); fi; }

has_bridge_filter() { [[ -d /proc/sys/net/bridge ]]; }

# A built-in module can't be loaded, so an error here says nothing.
load_modules() {
  local module
  for module in "${modules[@]}"; do modprobe "$module" 2>/dev/null || true; done
}

ensure_modules() {
  load_modules
  # RHEL 10 has br_netfilter in a package that its cloud images lack.
  if ! has_bridge_filter && has dnf; then
    dnf install -y -q "kernel-modules-extra-$(uname -r)" || true
    load_modules
  fi
  has_bridge_filter || fail "kernel $(uname -r) lacks the module br_netfilter. Install it, as with the package kernel-modules-extra"
}

step() {
  local missing=() setting
  need curl curl curl
  need tar tar tar
  need gzip gzip gzip
  need ip iproute2 iproute
  need iptables iptables iptables
  need conntrack conntrack conntrack-tools
  has_bridge_filter || need modprobe kmod kmod
  if ((${#missing[@]})) && has apt-get; then
    apt-get update -qq
    DEBIAN_FRONTEND=noninteractive apt-get -o DPkg::Lock::Timeout=300 install -y -qq --no-install-recommends ca-certificates "${missing[@]}"
  elif ((${#missing[@]})); then
    "$(command -v dnf || echo yum)" install -y -q "${missing[@]}"
  fi

  printf '%s\n' "${modules[@]}" | put /etc/modules-load.d/matryoshka.conf 644
  ensure_modules
  printf '%s = 1\n' "${settings[@]}" | put /etc/sysctl.d/90-matryoshka.conf 644
  for setting in "${settings[@]}"; do echo 1 >"/proc/sys/${setting//.//}"; done
}
