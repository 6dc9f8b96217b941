# Founds the cluster or joins it. An attempt that fails is undone, so the next starts clean.

undo() {
  kubeadm reset --force --cri-socket unix:///run/containerd/containerd.sock >/dev/null 2>&1
  # The reset empties directories that a user's files may be in.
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
  [[ ! -e $STATE/joining ]] || undo "an earlier attempt was cut off, and is now undone"
  if has_joined; then
    # It registers only as it starts.
    systemctl restart kubelet
  elif [[ $founding ]]; then
    install -m 600 /dev/stdin "$STATE/join.yaml" <<<"$founding"
    attempt init --config "$STATE/join.yaml" --skip-token-print
  else
    [[ $token ]] || exit 75
    install -m 600 /dev/stdin "$STATE/join.yaml" <<<"${joining/TOKEN/$token}"
    attempt join --config "$STATE/join.yaml"
  fi
  echo "$version" >"$STATE/version"
}
