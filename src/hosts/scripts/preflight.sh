# Names all that is wrong at once, and changes nothing.

is_listening() { grep -qsE "^ *[0-9]+: [0-9A-F]+:$(printf %04X "$1") [0-9A-F:]+ 0A " /proc/net/tcp /proc/net/tcp6; }

has_cgroup_v2() { [[ $(stat -fc %T /sys/fs/cgroup) == cgroup2fs ]]; }

# The version that will run: the host's own if that is kept, and otherwise the one that is fetched.
containerd_to_use() {
  local own
  own=$(containerd --version 2>/dev/null | awk '{sub(/^v/, "", $3); print $3}') || true
  if printf '1.6\n%s\n' "$own" | sort -VC; then echo "$own"; else echo "$containerd_version"; fi
}

# Adds to `faults` what the kubelet or kubeadm of `version` would refuse, unless the host has that version already.
check_version() {
  ! has_joined || [[ $(cat "$STATE/version" 2>/dev/null) != "$version" ]] || return 0
  local cures=()
  if ((minor >= 35)) && ! has_cgroup_v2; then
    [[ $allows_cgroup_v1 == true ]] || cures+=('fail-cgroupv1: "false" in kubeletExtraArgs')
    [[ $skips_verification == true ]] || cures+=("SystemVerification in ignorePreflightErrors")
    ((${#cures[@]} == 0)) ||
      faults+=("$version refuses its cgroup v1. Boot it with cgroup v2, or put ${cures[0]}${cures[1]:+ and ${cures[1]}}")
  fi
  if ((minor >= 35)) && [[ $has_pause_flag == true ]]; then
    faults+=("the kubelet of $version has no flag pod-infra-container-image. Remove it from kubeletExtraArgs")
  fi
  if ((minor >= 38)) && [[ $(containerd_to_use) == 1.* ]]; then
    faults+=("$version needs containerd 2, not $(containerd_to_use). Upgrade the host's, or set downloads.containerdVersion if it has none")
  fi
}

report_faults() { ((${#faults[@]} == 0)) || fail "the host isn't fit: $(printf '%s; ' "${faults[@]}")"; }

# An upgrade doesn't change this step's input, and must be checked before the node is drained.
recheck() {
  local faults=()
  check_version
  report_faults
}

step() {
  local faults=() found port
  # shellcheck source=/dev/null
  case " $(. /etc/os-release && echo "$ID $ID_LIKE") " in
    *" debian "* | *" ubuntu "*) found=debian ;;
    *" rhel "* | *" centos "* | *" fedora "*) found=rhel ;;
    *) faults+=("it is of neither the Debian nor the RHEL family") ;;
  esac
  [[ ${family:-$found} == "$found" ]] || faults+=("osType asks for the $family family")
  [[ -d /run/systemd/system ]] || faults+=("it doesn't run systemd")
  [[ $(architecture) =~ ^(amd64|arm64|ppc64le|s390x)$ ]] || faults+=("Kubernetes isn't built for $(uname -m)")
  printf '4.18\n%s\n' "$(uname -r)" | sort -VC || faults+=("its kernel $(uname -r) is older than 4.18")
  [[ -z $device || -e /sys/class/net/$device ]] || faults+=("it has no interface $device")
  if ! has_joined && [[ ! -e $STATE/joining ]]; then
    for port in "${ports[@]}"; do ! is_listening "$port" || faults+=("port $port is in use"); done
    (($(df -Pm /var/lib | awk 'NR == 2 {print $4}') >= 1024)) || faults+=("/var/lib has under 1 GiB free")
    [[ -z $data_directory || -z $(ls -A "$data_directory/member" 2>/dev/null) ]] || faults+=("$data_directory holds etcd's data")
  fi
  check_version
  report_faults
}
