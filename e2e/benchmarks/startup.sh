# shellcheck shell=bash
# How soon a ControlPlane works, in turns with the hand-made baseline. docs/benchmarks.md has the method.

. "$REPO/scripts/pki.sh"
. "$REPO/e2e/benchmarks/baseline.sh"
. "$REPO/e2e/benchmarks/measuring.sh"
ROUNDS=10
MEASURED_PROGRAMS=(kube-apiserver kube-controller-manager kube-scheduler etcd)

prepare() { load_control_plane_images "$KUBE_VERSION"; }

# race SIDE MANIFEST PORT: the function SIDE_credentials leaves admin.conf, admin.crt and admin.key here.
race() {
  local ask=(curl --silent --fail --insecure --max-time 1) url=https://$NODE_IP:$3
  STARTED=$(milliseconds)
  kubectl --namespace "$1" apply -f "$2" >/dev/null
  "$1_credentials"
  wait_for 120 "${ask[@]}" "$url/readyz"
  wait_for 120 kubectl --kubeconfig admin.conf --cache-dir cache get namespace default
  note "$1-kubectl"
  "$1_key_files"
  wait_for 120 "${ask[@]}" --cert admin.crt --key admin.key "$url/api/v1/namespaces/default/serviceaccounts/default"
  note "$1-account"
}

baseline_credentials() { :; }

baseline_key_files() { :; }

ours_credentials() {
  kubectl --namespace ours wait --for create secret/demo-kubeconfig --timeout 2m \
    -o 'go-template={{.data.value | base64decode}}' >admin.conf
}

ours_key_files() {
  sed -n 's/.*client-certificate-data: //p' admin.conf | base64 -d >admin.crt
  sed -n 's/.*client-key-data: //p' admin.conf | base64 -d >admin.key
}

host_writes() { operator_metrics | awk '/^matryoshka_writes_total/ {sum += $NF} END {print sum + 0}'; }

# The sandbox's own programs are elsewhere.
resident_mebibytes() { awk '/^VmRSS/ {print int($2 / 1024)}' "/proc/$(pgrep -f "^/usr/local/bin/$1 ")/status"; }

idle_costs() {
  local before binary
  NAMESPACE=ours eventually prints 'BackedUp: *' condition BackedUp controlplane/demo
  sleep 30
  before=$(host_writes)
  sleep 60
  note idle-writes $(($(host_writes) - before))
  for binary in "${MEASURED_PROGRAMS[@]}"; do note "$binary" "$(resident_mebibytes "$binary")"; done
}

baseline() {
  baseline_certificates baseline
  baseline_manifest baseline >../baseline.yaml
  race baseline ../baseline.yaml "$BASELINE_PORT"
}

ours() {
  local before
  echo "{apiVersion: matryoshka.onmetal.de/v1alpha1, kind: ControlPlane, metadata: {name: demo},
    spec: {version: $KUBE_VERSION, expose: {type: NodePort, host: $NODE_IP, nodePort: 30443}}}" >../ours.yaml
  before=$(host_writes)
  race ours ../ours.yaml 30443
  kubectl --namespace ours wait --for condition=Ready controlplane/demo --timeout 2m >/dev/null
  note ours-ready
  NAMESPACE=ours await_up_to_date demo
  note writes $(($(host_writes) - before))
  ((round < ROUNDS)) || idle_costs
}

# The same two programs with no pod around them.
floor() {
  local processes
  baseline_certificates floor
  STARTED=$(milliseconds)
  # shellcheck disable=SC2046 # lists of words
  {
    "$ETCD_PROGRAMS/etcd" --listen-peer-urls http://127.0.0.1:12380 $(etcd_tls_flags .) \
      --listen-client-urls https://127.0.0.1:12379 --advertise-client-urls https://127.0.0.1:12379 &
    processes=$!
    kube-apiserver $(api_server_flags . https://127.0.0.1:12379) &
    processes+=" $!"
  } >log 2>&1
  POLL=0.1 wait_for 60 curl --silent --fail --cacert ca.crt "https://127.0.0.1:$BASELINE_PORT/readyz"
  note floor
  # shellcheck disable=SC2086 # a list of words
  kill -KILL $processes
  wait 2>/dev/null
}

# Each turn has a new namespace, a new directory and an otherwise idle host.
turn() (
  cd "$(mktemp -d -p "$WORK")" || exit
  kubectl create namespace "$1" >/dev/null
  eventually kubectl --namespace "$1" get serviceaccount default
  sleep $SETTLE
  "$1"
  clear_namespace "$1"
)

scenario() {
  install_chart
  kubectl delete namespace baseline ours --ignore-not-found >/dev/null
  local round side HAS_MISSED=false
  for round in $(seq "$ROUNDS"); do
    for side in baseline ours; do turn $side; done
    (cd "$(mktemp -d -p "$WORK")" && floor)
    step "round $round, in ms: $(latest {baseline,ours}-{kubectl,account} floor)"
  done
  compare 'To the first kubectl answer' kubectl 1.1
  compare 'To the default ServiceAccount' account 0.7
  printf '%-40s %5s s\n' 'To Ready' "$(seconds ours-ready)" 'Bare processes, to /readyz' "$(seconds floor)"
  printf '%-40s %5s\n' 'Writes to the host for one tenant' "$(median writes)" 'The same in an idle minute' "$(median idle-writes)"
  for side in "${MEASURED_PROGRAMS[@]}"; do
    printf '%-40s %5s MiB\n' "Idle memory of $side" "$(median "$side")"
  done
  ! $HAS_MISSED
}
