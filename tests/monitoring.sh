#!/usr/bin/env bash
# Holds the chart's dashboard and alerts against a Prometheus that scrapes the real operator and gateway.
# It plays the kubelet and the Prometheus operator. Usage: tests/host.sh tests/monitoring.sh BINARY
set -euo pipefail
. "$(dirname "$0")/../scripts/env.sh"
. "$REPO/scripts/versions.sh"

[[ ${HOST_DIRECTORY:-} && $# == 1 ]] || die "run it with: make monitoring"
BINARY=$(realpath "$1")
PATH=$TOOLS/prometheus/bin:$PATH
PROMETHEUS=127.0.0.1:9090
PATIENCE=90
cd "$HOST_DIRECTORY"

step() { printf '%4ss  %s\n' "$SECONDS" "$*"; }
platform() { kubectl --namespace matryoshka-system "$@"; }
team() { kubectl --namespace team "$@"; }

# The query gives a number, and no error.
answers() {
  promtool query instant -o json "http://$PROMETHEUS" "$1" | jq -e 'any(.value[1] != "NaN")' >/dev/null ||
    { echo "it gave no number" >&2; return 1; }
}

await() { POLL=0.5 wait_for "$PATIENCE" answers "$1"; }

save_metrics_token() {
  platform get secret matryoshka-metrics -o json | jq -er '.data.token // empty | @base64d' >matryoshka-metrics.token
}

install_chart() {
  step "the chart installs with everything on"
  local kind size
  for kind in ServiceMonitor PodMonitor PrometheusRule; do
    kubectl create -f - >/dev/null <<END
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: ${kind,,}s.monitoring.coreos.com}
spec:
  group: monitoring.coreos.com
  names: {kind: $kind, plural: ${kind,,}s}
  scope: Namespaced
  versions: [{name: v1, served: true, storage: true, schema: {openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}}}]
END
    wait_for "$PATIENCE" kubectl get "${kind,,}s"
  done
  # No pod can take a backup here, so its controller is off and its part is played.
  helm install matryoshka "$REPO/charts/matryoshka" --namespace matryoshka-system --create-namespace --take-ownership \
    --force-conflicts --set=metrics.{serviceMonitor,podMonitor,rules,dashboard}.enabled=true \
    --set 'replicas=2,shards={east},controllers={*,-backup},apis.sites=true,admissionPolicy.enabled=true' \
    --set gateway.enabled=true,gateway.domain=gw.test,gateway.replicas=1 >/dev/null
  size=$(platform get secrets -l owner=helm -o 'go-template={{range .items}}{{.data.release | base64decode | len}}{{end}}')
  step "its release takes $((size / 1024)) of 1024 KiB"
  wait_for "$PATIENCE" save_metrics_token
  platform get prometheusrule matryoshka -o json | jq .spec >rules.json
  platform get configmaps -l grafana_dashboard=1 -o json | jq '.items[0].data[] | fromjson' >dashboard.json
}

# Each gets an address on the loopback device.
list_pods() {
  platform get deployments,pods -o json | jq -e '.items | group_by(.kind) | select(length == 2) | . as [$deployments, $pods]
    | select(($deployments | map(.spec.replicas) | add) == ($pods | length))
    | $pods | to_entries | map(.value + {address: "127.0.1.\(.key + 1)"})' >pods.json
}

# Each pod becomes a process, with its arguments and its account. The arguments need the pod's name and UID filled in, or all
# replicas would hold the Lease under one identity.
run_pods() {
  local pod name arguments
  jq -c '.[]' pods.json | while read -r pod; do
    name=$(jq -r .metadata.name <<<"$pod")
    kubectl config view --raw -o json |
      jq --arg token "$(platform create token "$(jq -r .spec.serviceAccountName <<<"$pod")")" \
        '.users[0].user = {$token} | .contexts[0].context.namespace = "matryoshka-system"' >"$name.conf"
    mapfile -t arguments < <(jq -r '.metadata as $pod
      | (.spec.containers[0].args[] | sub("[$][(]POD_NAME[)]"; $pod.name) | sub("[$][(]POD_UID[)]"; $pod.uid)
        | sub("/var/run/secrets/metrics/"; "matryoshka-metrics.")),
      "--metrics-bind-address=\(.address):8080", "--health-probe-bind-address=0"' <<<"$pod")
    KUBECONFIG=$name.conf "$BINARY" "${arguments[@]}" 2>"$name.pod.log" &
  done
}

# A job for each monitor, with the pods and the ports that it leads to.
scrape_jobs() {
  platform get services,servicemonitors,podmonitors -o json | jq --slurpfile pods pods.json '
    def selected($selector): select(.metadata.labels as $labels | $labels + $selector.matchLabels == $labels
      and all($selector.matchExpressions[]?; .operator == "In" and IN($labels[.key]; .values[])));
    def target($port): {
      targets: ["\(.address):\(.spec.containers[].ports[] | select(.name == $port).containerPort)"],
      labels: {namespace: .metadata.namespace, pod: .metadata.name}
    };
    def job($endpoint; targets): {
      job_name: .kind, honor_labels: ($endpoint.honorLabels // false), static_configs: [targets],
      authorization: {credentials_file: ($endpoint.authorization.credentials | "\(.name).\(.key)")}
    };
    [.items[] | select(.kind == "Service")] as $services | [.items[] | .spec.selector as $selector
      | (.spec.podMetricsEndpoints[]? as $endpoint | job($endpoint; $pods[0][] | selected($selector) | target($endpoint.port))),
        (.spec.endpoints[]? as $endpoint | job($endpoint; $services[] | selected($selector) | .spec as $service
          | $pods[0][] | selected({matchLabels: $service.selector})
          | target($service.ports[] | select(.name == $endpoint.port).targetPort)))]'
}

start() {
  step "both monitors lead to every pod"
  wait_for "$PATIENCE" list_pods
  scrape_jobs | jq '{global: {scrape_interval: "1s", evaluation_interval: "1s"}, rule_files: ["rules.json"], scrape_configs: .}' \
    >prometheus.json
  prometheus --config.file prometheus.json --storage.tsdb.path samples --web.listen-address "$PROMETHEUS" 2>prometheus.log &
  # The gateway starts without one of its rights, so that there are watch errors to count.
  kubectl get clusterrolebinding matryoshka-gateway:matryoshka-system:services -o json >binding.json
  kubectl delete -f binding.json >/dev/null
  run_pods
  await "count(sum by (job) (up) == $(jq length pods.json)) == 2"
  await 'count(matryoshka_leader{job="PodMonitor"} == 1) == 2'
  await 'matryoshka_watch_errors_total{kind="Service"} > 0'
  kubectl create -f binding.json >/dev/null
  step "the operator's metrics need the token"
  local address header
  address=$(jq -r 'map(select(.metadata.labels["app.kubernetes.io/name"] == "matryoshka"))[0].address' pods.json)
  for header in 'Authorization:' 'Authorization: Bearer wrong'; do
    [[ $(curl --silent --noproxy '*' -o /dev/null -w '%{http_code}' --header "$header" "http://$address:8080/metrics") == 401 ]] ||
      die "the operator served its metrics with $header"
  done
}

# resource KIND NAME SPEC_FIELDS
resource() {
  team create -f - >/dev/null <<<"{apiVersion: matryoshka.onmetal.de/v1alpha1, kind: $1, metadata: {name: $2}, spec: {$3}}"
}

set_status() { team patch "$1" --subresource status --type merge --patch "status: {$2}" >/dev/null; }

# good_backup CONTROL_PLANE TIME
good_backup() {
  local note
  note=$(team get configmap "$1-record" -o json | jq -c --arg time "$2" '{
    cluster: (.data["record.json"] | fromjson.identity),
    location: {store: {}, keySecret: {}, path: ""},
    index: {format: 1, payload: "", takenAt: $time, kubernetesVersion: "", etcdVersion: "", revision: 1, keys: 1, size: 1, sha256: ""}
  }')
  resource Backup "$1" "controlPlane: $1"
  team annotate backup "$1" "matryoshka.onmetal.de/backup=$note" >/dev/null
  set_status "backup/$1" "observedGeneration: 1, conditions: [
    {type: Ready, status: 'True', reason: Ready, message: '', lastTransitionTime: '$2', observedGeneration: 1}]"
}

# It fails, as no API server runs.
dial_tenant() {
  openssl s_client -connect 127.0.0.1:8443 -servername down.team.gw.test </dev/null || true
  answers 'rate(matryoshka_gateway_connections_total{outcome="unreachable"}[1m]) > 0'
}

make_tenants() {
  step "tenants give every series, under their own namespace"
  kubectl create namespace team >/dev/null
  resource ControlPlane down "version: $KUBE_VERSION, expose: {type: SharedGateway}"
  # What only running pods could tell stays in the status of one that is suspended.
  resource ControlPlane played "version: $KUBE_VERSION, backup: {}, suspend: true"
  resource Etcd full "suspend: true"
  set_status controlplane/played "version: v$KUBE_VERSION, firstReadyAt: '$(date -u +%FT%TZ)'"
  set_status etcd/full "databaseSize: 1920Mi, quota: 2Gi"
  await 'count(matryoshka_control_plane_certificate_expiry_timestamp_seconds{namespace="team",name="down"} > time()) == 2'
  good_backup down 2020-01-01T00:00:00Z
  POLL=0.5 wait_for "$PATIENCE" dial_tenant
}

check_dashboard() {
  local query
  jq -r '.. | .expr? // empty | gsub("[$]namespace"; "team") | gsub("[$]__rate_interval"; "5m")' dashboard.json >queries
  jq -r '.templating.list[] | select(.type == "query").query
    | sub("^label_values[(](?<series>.*), (?<name>.*)[)]$"; "\(.series){\(.name)=\"team\"}")' dashboard.json >>queries
  step "each of the dashboard's $(wc -l <queries) queries answers"
  while read -r query; do await "$query"; done <queries
}

check_alerts() {
  local name
  step "each metric of the alerts is there, and they see the faults that were made"
  for name in $(jq -r '[.. | .expr? // empty | scan("matryoshka_[a-z_]+")] | unique[]' rules.json); do await "$name"; done
  await 'ALERTS{alertname="MatryoshkaControlPlaneNotReady",namespace="team",name="down"}'
  await 'ALERTS{alertname="MatryoshkaBackupOld",namespace="team",name="down"}'
  await 'ALERTS{alertname="MatryoshkaBackupFailing",namespace="team",name="played"}'
  await 'ALERTS{alertname="MatryoshkaEtcdNearQuota",namespace="team",name="full"}'
  await 'ALERTS{alertname="MatryoshkaGatewayConnectionsFailing"}'
  await 'absent(ALERTS{alertname=~"MatryoshkaNoLeader|MatryoshkaCertificateExpiring"})'
  ! grep 'Evaluating rule failed' prometheus.log || die "Prometheus couldn't evaluate a rule"
}

check_runbooks() {
  step "each alert links to a runbook"
  diff <(jq -r '.groups[].rules[].annotations.runbook_url' rules.json | sort) \
    <(sed -n 's|^## \(.*\)|docs/runbooks.md#\L\1|p' "$REPO/docs/runbooks.md" | sort)
}

trap '(($? == 0)) || tail -n 5 ./*.pod.log prometheus.log >&2' EXIT
install_chart
check_runbooks
start
make_tenants
check_dashboard
check_alerts
step passed
