# shellcheck shell=bash
# A client that creates 20 ConfigMaps a second in a ControlPlane, on a new connection each time.

# start_writer CONTROL_PLANE SECONDS_PER_REQUEST
start_writer() {
  WRITTEN_TO=$1
  # Ten at 2 a second, as one that waits for a slow answer would fall behind. awk keeps their lines whole.
  # shellcheck disable=SC2016 # for the pod's shell
  restricted_pod writer "$CURL_IMAGE" "{\"secret\": {\"secretName\": \"$1-admin\"}}" \
    sh -c 'for each in $(seq 10); do "$0" "$@" 2>&1 | awk "{print; fflush()}" & sleep 0.05; done; wait' \
    curl --silent --no-buffer --rate 2/s --max-time "$2" --http1.1 --header 'Connection: close' --user-agent writer \
    --cacert /volume/ca.crt --cert /volume/tls.crt --key /volume/tls.key \
    --json '{"metadata": {"generateName": "written-"}}' \
    --write-out '%{stderr}answer %{http_code} %{num_connects} %{errormsg}\n' \
    "https://$1:6443/api/v1/namespaces/default/configmaps?fieldManager=w[1-100000]"
  eventually has_written 20
}

acknowledged() { host logs writer | grep -c '^answer 201'; }

has_written() { (($(acknowledged) >= $1)); }

# Waits for writes to flow, stops the writer, and checks that the tenant has each write that it acknowledged.
expect_no_lost_write() {
  eventually has_written $(($(acknowledged) + 20))
  host logs writer --timestamps >"$WORK/writer.log"
  host delete pod writer --now >/dev/null
  cut -d' ' -f2- "$WORK/writer.log" | jq -Rr 'fromjson? | objects | select(.kind == "ConfigMap").metadata.name' | sort >"$WORK/acknowledged"
  eventually within "$WRITTEN_TO" get configmaps/kube-root-ca.crt
  within "$WRITTEN_TO" get configmaps --no-headers | cut -d' ' -f1 | sort >"$WORK/stored"
  (($(wc -l <"$WORK/acknowledged") >= 40)) || die "the writer's log names too few writes"
  expect '' comm -23 "$WORK/acknowledged" "$WORK/stored"
  step "  $(grep -c . "$WORK/acknowledged") writes acknowledged at $(write_rate) a second, none lost;" \
    "$(failed_requests | wc -l | tr -d ' ') requests failed; longest pause $(longest_pause) s"
}

# The second of each acknowledgement, as a JSON list.
write_times() {
  grep ' answer 201' "$WORK/writer.log" | jq -Rn '[inputs | capture("^(?<whole>[^.Z]+)(?<part>[.][0-9]+)?Z")
    | (.whole + "Z" | fromdate) + ("0" + (.part // "") | tonumber)]'
}

write_rate() { write_times | jq 'length / (last - first) | round'; }

longest_pause() { write_times | jq '[range(1; length) as $n | .[$n] - .[$n - 1]] | max * 10 | ceil / 10'; }

# Also any that didn't have a connection of its own.
failed_requests() { grep ' answer ' "$WORK/writer.log" | matching -v ' answer 201 1 '; }

expect_no_failed_write() {
  expect_no_lost_write
  expect '' failed_requests
}

expect_writes_resumed() {
  expect_no_lost_write
  expect true jq -n "$(longest_pause) <= 15"
}
