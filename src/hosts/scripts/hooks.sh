step() {
  local hook program
  for hook in "${hooks[@]}"; do
    read -r program _ <<<"$hook"
    [[ $program != /* || ! -f $program || -x $program ]] || chmod +x "$program"
    bash -c "$hook"
  done
}
