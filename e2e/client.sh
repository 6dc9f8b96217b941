# shellcheck shell=bash
# A client outside the host that writes 20 times a second, and follows the published kubeconfig.

fetch_kubeconfig() { secret_file "$1-kubeconfig" value >"$WORK/client.new" && mv "$WORK/client.new" "$WORK/client.conf"; }

# start_client CONTROL_PLANE
start_client() {
  fetch_kubeconfig "$1"
  while sleep 2; do fetch_kubeconfig "$1" || true; done &
  python3 "$REPO/e2e/programs/client.py" "$WORK/client.conf" >"$WORK/answers" &
  CLIENT=$!
  eventually has_answers 20
}

count_answers() { wc -l <"$WORK/answers"; }

has_answers() { (($(count_answers) >= $1)); }

expect_no_failure_so_far() { expect '' grep -v ' ok$' "$WORK/answers"; }

# stop_client CONTROL_PLANE: no request has failed, and the tenant has every write.
stop_client() {
  eventually has_answers $(($(count_answers) + 40))
  kill "$CLIENT"
  expect_no_failure_so_far
  expect '' comm -23 <(cut -d' ' -f2 "$WORK/answers" | sort) <(within "$1" get configmaps --no-headers | cut -d' ' -f1 | sort)
  step "$(sort -n "$WORK/answers" | awk 'NR == 1 {first = $1} last && $1 - last > most {most = $1 - last} {last = $1}
    END {printf "%d writes at %.0f a second, none failed or lost; longest pause %.1f s", NR, NR / (last - first), most}')"
}
