# Names all that is wrong at once, and changes nothing.

is_listening() { grep -qsE "^ *[0-9]+: [0-9A-F]+:$(printf %04X "$1") [0-9A-F:]+ 0A " /proc/net/tcp /proc/net/tcp6; }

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
  ((${#faults[@]} == 0)) || fail "the host isn't fit: $(printf '%s; ' "${faults[@]}")"
}
