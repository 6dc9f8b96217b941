# shellcheck shell=bash
# Clients outside the host. Each writes to one ControlPlane at a steady rate, and follows its published kubeconfig.

fetch_kubeconfig() { secret_file "$1-kubeconfig" value >"$WORK/$1.client.new" && mv "$WORK/$1.client"{.new,}; }

# start_client CONTROL_PLANE [WRITES_PER_SECOND]
start_client() {
  fetch_kubeconfig "$1"
  while sleep 2; do fetch_kubeconfig "$1" || true; done &
  echo $! >"$WORK/$1.pids"
  : >"$WORK/$1.answers"
  python3 "$REPO/e2e/programs/client.py" "$WORK/$1.client" "${2:-20}" >>"$WORK/$1.answers" &
  echo $! >>"$WORK/$1.pids"
  await_answers "$1" 20
}

has_answers() { (($(wc -l <"$WORK/$1.answers") >= $2)); }

# await_answers CONTROL_PLANE COUNT: that many more.
await_answers() { eventually has_answers "$1" $(($(wc -l <"$WORK/$1.answers") + $2)); }

expect_no_failure_so_far() { expect '' matching -v ' ok$' "$WORK"/*.answers; }

# Prints the longest time between two writes that succeeded, in seconds.
longest_pause_of() {
  grep ' ok$' "$WORK/$1.answers" | sort -n | awk 'last && $1 - last > most {most = $1 - last} {last = $1} END {printf "%.1f", most}'
}

# end_client CONTROL_PLANE: the tenant has every write that it acknowledged.
end_client() {
  await_answers "$1" 40
  xargs kill <"$WORK/$1.pids"
  grep ' ok$' "$WORK/$1.answers" | cut -d' ' -f2 | sort >"$WORK/acknowledged"
  within "$1" get configmaps --no-headers | cut -d' ' -f1 | sort >"$WORK/stored"
  expect '' comm -23 "$WORK/acknowledged" "$WORK/stored"
  step "  $1: $(wc -l <"$WORK/acknowledged") writes acknowledged, none lost; $(matching -vc ' ok$' "$WORK/$1.answers") failed;" \
    "longest pause $(longest_pause_of "$1") s"
}

# stop_client CONTROL_PLANE: and no request has failed.
stop_client() {
  end_client "$1"
  expect_no_failure_so_far
}
