# Sets up the kubelet's systemd service. kubeadm starts the service when the host joins.

UNIT=/etc/systemd/system/kubelet.service.d/90-matryoshka.conf
KUBEADM_FLAGS=/var/lib/kubelet/kubeadm-flags.env

# first_address FAMILY: prints the interface's first address that is neither temporary nor deprecated.
first_address() { ip -o "-$1" address show dev "$device" scope global -temporary -deprecated | awk '{sub("/.*", "", $4); print $4; exit}'; }

# Prints --node-ip. If the SSH address is a DNS name or behind NAT and no device is set, the kubelet chooses.
node_addresses() {
  local family found=() own
  own=$(ip -o address show | awk -v wanted="$address" '{sub("/.*", "", $4)} $4 == wanted {print $2; exit}')
  device=${device:-$own}
  [[ $device ]] || return 0
  for family in "${families[@]}"; do
    if [[ $device == "$own" && $family == "$([[ $address == *:* ]] && echo 6 || echo 4)" ]]; then
      found+=("$address")
    else
      found+=("$(first_address "$family")")
      [[ ${found[-1]} ]] || fail "the cluster's network needs an IPv$family address on $device"
    fi
  done
  (IFS=, && echo "--node-ip=${found[*]}")
}

step() {
  local addresses program earlier
  earlier=$(cat $UNIT 2>/dev/null || true)
  addresses=$(node_addresses)
  # The kubelet refuses this flag from 1.35. Only kubeadm 1.35 removes it, and a worker may skip that minor.
  if ((minor >= 35)) && [[ -e $KUBEADM_FLAGS ]]; then sed -i -E 's/ ?--pod-infra-container-image=[^ "]*//' $KUBEADM_FLAGS; fi
  if ! systemctl cat kubelet >/dev/null 2>&1; then
    printf '[Unit]\nDescription=kubelet\n[Install]\nWantedBy=multi-user.target\n' | put /etc/systemd/system/kubelet.service 644
  fi
  put $UNIT 644 <<END
[Unit]
Wants=network-online.target
After=network-online.target containerd.service
StartLimitIntervalSec=0
[Service]
EnvironmentFile=-$KUBEADM_FLAGS
ExecStartPre=-$(command -v swapoff || echo /bin/true) -a
ExecStart=
ExecStart=$bin/kubelet --config=/var/lib/kubelet/config.yaml --kubeconfig=/etc/kubernetes/kubelet.conf \\
  --bootstrap-kubeconfig=/etc/kubernetes/bootstrap-kubelet.conf \$KUBELET_KUBEADM_ARGS $addresses${cgroup_flag:+ $cgroup_flag} $flags
Restart=always
RestartSec=2
END
  systemctl daemon-reload
  systemctl enable --quiet kubelet
  if has_joined; then
    systemctl restart kubelet
    await_kubelet
  fi
  find /opt/matryoshka -mindepth 1 -maxdepth 1 ! -path "${bin%/bin}" -exec rm -rf {} +
  for program in "$bin"/*; do
    [[ -e /usr/local/bin/${program##*/} ]] || { track "/usr/local/bin/${program##*/}" && ln -sf "$program" /usr/local/bin/; }
  done
}

await_kubelet() {
  local deadline=$((SECONDS + 60))
  until curl --silent --noproxy '*' --insecure --output /dev/null https://localhost:10250 ||
    curl --silent --noproxy '*' --fail --output /dev/null http://127.0.0.1:10248/healthz; do
    ((SECONDS < deadline && $(systemctl show --property NRestarts --value kubelet) < 2)) || roll_back
    sleep 1
  done
}

# Restores the previous unit. Otherwise one wrong flag on a Cluster would stop every node.
roll_back() {
  local reason
  reason=$(journalctl -u kubelet -o cat -n 400 | grep -E '^E|^[Ee]rror' | tail -n 1) || true
  if [[ $earlier ]]; then put $UNIT 644 <<<"$earlier"; else rm $UNIT; fi
  systemctl daemon-reload
  systemctl restart kubelet
  fail "the kubelet didn't start with the new settings, so the old ones are back. $reason"
}
