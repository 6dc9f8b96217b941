# shellcheck shell=bash
# Eight control planes that start at once, in turns with eight of the hand-made baseline.

. "$REPO/scripts/pki.sh"
. "$REPO/e2e/benchmarks/baseline.sh"
. "$REPO/e2e/benchmarks/measuring.sh"
ROUNDS=${ROUNDS:-3} CROWD=(1 2 3 4 5 6 7 8)

prepare() { load_control_plane_images "$KUBE_VERSION"; }

# The node's two cores can't grant eight times our requests, and the baseline asks for none.
NO_REQUESTS='{requests: {cpu: 1m}}'

make_namespaces() {
  local each
  for each in "${CROWD[@]}"; do kubectl create namespace "$1-$each" >/dev/null; done
  for each in "${CROWD[@]}"; do eventually kubectl --namespace "$1-$each" get serviceaccount default; done
}

clear_namespaces() {
  local each
  for each in "${CROWD[@]}"; do clear_namespace "$1-$each" & done
  wait
}

await_in_each() {
  local each
  for each in "${CROWD[@]}"; do
    POLL=0.5 wait_for 600 curl --silent --fail --insecure --max-time 5 --cert "$each/admin.crt" --key "$each/admin.key" \
      "https://$NODE_IP:$((30450 + each))/$1"
  done
}

baseline() {
  local each
  for each in "${CROWD[@]}"; do
    mkdir "$each"
    (
      cd "$each" || exit
      BASELINE_PORT=$((30450 + each)) BASELINE_IP=10.96.0.$((100 + each))
      baseline_certificates "baseline-$each"
      baseline_manifest "baseline-$each" | kubectl --namespace "baseline-$each" create --dry-run=client -f - -o json
    )
  done >all.json
  sleep $SETTLE
  STARTED=$(milliseconds)
  kubectl create -f all.json >/dev/null
  await_in_each api/v1/namespaces/default/serviceaccounts/default
  note baseline-account
  # The rest of what `Ready` asks of the components.
  for each in kube-controller-manager kube-scheduler; do
    await_in_each "apis/coordination.k8s.io/v1/namespaces/kube-system/leases/$each"
  done
  note baseline-ready
}

operator_figure() { awk "$2" "/proc/$(pgrep -f '^[^ ]*matryoshka operator')/$1"; }

# shellcheck disable=SC2016 # awk's
operator_kibibytes() { operator_figure status '/^VmRSS/ {print $2}'; }

# shellcheck disable=SC2016 # awk's
operator_milliseconds() { operator_figure stat '{print ($14 + $15) * 10}'; }

ours() {
  local each before
  for each in "${CROWD[@]}"; do
    echo "--- {apiVersion: matryoshka.onmetal.de/v1alpha1, kind: ControlPlane, metadata: {name: demo, namespace: ours-$each}, spec: {
      version: $KUBE_VERSION, resources: {apiServer: $NO_REQUESTS, controllerManager: $NO_REQUESTS, scheduler: $NO_REQUESTS, etcd: $NO_REQUESTS}}}"
  done | sed 's/^--- /---\n/' >all.yaml
  sleep $SETTLE
  STARTED=$(milliseconds)
  kubectl create -f all.yaml >/dev/null
  kubectl wait --for condition=Ready -f all.yaml --timeout 10m >/dev/null
  note ours-ready
  ((round == 1)) || return 0
  kubectl wait --for condition=UpToDate -f all.yaml --timeout 10m >/dev/null
  sleep 30
  before=$(operator_milliseconds)
  sleep 90
  note processor $((($(operator_milliseconds) - before) * 2 / 3 / ${#CROWD[@]}))
  note memory $((($(operator_kibibytes) - EMPTY) / ${#CROWD[@]}))
}

scenario() {
  install_chart
  sleep $SETTLE
  local round side HAS_MISSED=false EMPTY
  EMPTY=$(operator_kibibytes)
  for round in $(seq "$ROUNDS"); do
    for side in baseline ours; do
      make_namespaces $side
      (cd "$(mktemp -d -p "$WORK")" && $side)
      clear_namespaces $side
    done
    step "round $round, in ms: $(latest baseline-account {baseline,ours}-ready)"
  done
  compare 'Until all eight are ready' ready 1.1
  printf '%-40s %5s %s\n' "The baseline, to its ServiceAccounts" "$(seconds baseline-account)" s \
    'The operator, with no tenant' "$EMPTY" KiB 'More for each that is Ready' "$(median memory)" KiB \
    'Its processor time for each, at rest' "$(median processor)" 'ms a minute'
  ! $HAS_MISSED
}
