# Runs kubeadm init or kubeadm join. A failed attempt is undone, so that the next one starts clean.

undo() {
  kubeadm reset --force --cri-socket unix:///run/containerd/containerd.sock >/dev/null 2>&1
  # kubeadm reset empties directories that may hold the user's files, so those must be copied again.
  rm -f "$STATE/joining" "$STATE/join.yaml" "$STATE/done/EnsureCopyFiles"
  fail "$*"
}

attempt() {
  touch "$STATE/joining"
  put_files
  kubeadm "$@" >"$STATE/logs/kubeadm" 2>&1 ||
    undo "$(grep -iE 'error' "$STATE/logs/kubeadm" | tail -n 4) $(journalctl -u kubelet -o cat -n 200 | grep 'command failed' | tail -n 1)"
  rm "$STATE/joining" "$STATE/join.yaml"
}

step() {
  [[ ! -e $STATE/joining ]] || undo "an earlier attempt was interrupted and has been undone"
  if has_joined; then
    # The kubelet registers its Node only when it starts.
    systemctl restart kubelet
  elif [[ $init_config ]]; then
    install -m 600 /dev/stdin "$STATE/join.yaml" <<<"$init_config"
    attempt init --config "$STATE/join.yaml" --skip-token-print
  else
    [[ $token ]] || exit 75
    install -m 600 /dev/stdin "$STATE/join.yaml" <<<"${join_config/TOKEN/$token}"
    attempt join --config "$STATE/join.yaml"
  fi
  echo "$version" >"$STATE/version"
}
