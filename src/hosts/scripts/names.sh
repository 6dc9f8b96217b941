# Edits /etc/hosts in place, because it may be a mount, and host-network pods copy it.
step() {
  local kept line
  kept=$(grep -v ' # matryoshka$' /etc/hosts || true)
  {
    echo "$kept"
    for line in "${lines[@]}"; do echo "$line # matryoshka"; done
  } >/etc/hosts
}
