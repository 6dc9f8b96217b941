# In place, as /etc/hosts may be a mount, and pods in the host's network copy it.
step() {
  local kept line
  kept=$(grep -v ' # matryoshka$' /etc/hosts || true)
  {
    echo "$kept"
    for line in "${lines[@]}"; do echo "$line # matryoshka"; done
  } >/etc/hosts
}
