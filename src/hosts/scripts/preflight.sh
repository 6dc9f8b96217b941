# Checks the host without changing it, and reports all problems at once.

is_listening() { grep -qsE "^ *[0-9]+: [0-9A-F]+:$(printf %04X "$1") [0-9A-F:]+ 0A " /proc/net/tcp /proc/net/tcp6; }

has_cgroup_v2() { [[ $(stat -fc %T /sys/fs/cgroup) == cgroup2fs ]]; }

containerd_to_use() { if needs_containerd; then echo "$containerd_version"; else installed_containerd; fi; }

# Adds to `problems` what the kubelet or kubeadm of `version` would refuse, unless the host already runs that version.
check_version() {
  ! has_joined || [[ $(cat "$STATE/version" 2>/dev/null) != "$version" ]] || return 0
  local fixes=()
  if ((minor >= 35)) && ! has_cgroup_v2; then
    [[ $allows_cgroup_v1 == true ]] || fixes+=('fail-cgroupv1: "false" in kubeletExtraArgs')
    [[ $skips_verification == true ]] || fixes+=("SystemVerification in ignorePreflightErrors")
    ((${#fixes[@]} == 0)) ||
      problems+=("$version refuses cgroup v1. Boot the host with cgroup v2, or put ${fixes[0]}${fixes[1]:+ and ${fixes[1]}}")
  fi
  if ((minor >= 35)) && [[ $has_pause_flag == true ]]; then
    problems+=("the kubelet of $version has no flag pod-infra-container-image. Remove it from kubeletExtraArgs")
  fi
  if ((minor >= 38)) && [[ $(containerd_to_use) == 1.* ]]; then
    problems+=("$version needs containerd 2, not $(containerd_to_use). Upgrade containerd on the host, or set downloads.containerdVersion if the host has none")
  fi
}

report_problems() { ((${#problems[@]} == 0)) || fail "the host failed the preflight checks: $(printf '%s; ' "${problems[@]}")"; }

# An upgrade doesn't change this step's digest, but must be checked before the node is drained.
recheck() {
  local problems=()
  check_version
  report_problems
}

step() {
  local problems=() found port
  # shellcheck source=/dev/null
  case " $(. /etc/os-release && echo "$ID $ID_LIKE") " in
    *" debian "* | *" ubuntu "*) found=debian ;;
    *" rhel "* | *" centos "* | *" fedora "*) found=rhel ;;
    *) problems+=("the operating system is in neither the Debian nor the RHEL family") ;;
  esac
  [[ ${family:-$found} == "$found" ]] || problems+=("osType asks for the $family family")
  [[ -d /run/systemd/system ]] || problems+=("systemd isn't running")
  [[ $(architecture) =~ ^(amd64|arm64|ppc64le|s390x)$ ]] || problems+=("Kubernetes isn't built for $(uname -m)")
  printf '4.18\n%s\n' "$(uname -r)" | sort -VC || problems+=("kernel $(uname -r) is older than 4.18")
  [[ -z $device || -e /sys/class/net/$device ]] || problems+=("there is no network interface $device")
  if ! has_joined && [[ ! -e $STATE/joining ]]; then
    for port in "${ports[@]}"; do ! is_listening "$port" || problems+=("port $port is in use"); done
    (($(df -Pm /var/lib | awk 'NR == 2 {print $4}') >= 1024)) || problems+=("/var/lib has under 1 GiB free")
    [[ -z $data_directory || -z $(ls -A "$data_directory/member" 2>/dev/null) ]] || problems+=("$data_directory already holds etcd data")
  fi
  check_version
  report_problems
}
