# shellcheck shell=bash
# Runs Kubernetes' conformance tests against a tenant with two workers. FOCUS selects tests, and STORE=shared uses a shared etcd.

. "$REPO/e2e/workers.sh"
SUITE=$TOOLS/kubernetes-$KUBE_VERSION/bin
REGISTRY_PORT=8070
# The tests mostly wait, so several run at once even on two cores. Those that are marked as serial run alone at the end.
PROCESSES=8
REPORTS=$ARTIFACTS/conformance-reports
# The workers are hosts 2 and 3, and each has the range of pods that the controller manager will give it.
WORKERS=(2 3)

prepare() {
  prepare_workers
  "$REPO/scripts/tools.sh" "conformance-$KUBE_VERSION"
  load_control_plane_images "$KUBE_VERSION"
}

clean_up() {
  local number
  for number in "${WORKERS[@]}"; do in_sandbox host_down "$number"; done
}

tenant() { outside demo "$@"; }

pod_range() { echo "10.245.$(($1 - 2)).0/24"; }

# Some tests always pull, so the images come from a registry.
start_registry() {
  # shellcheck disable=SC2046 # lists of words
  in_sandbox publish_images $(addon_images) \
    $(listed_images 'etcd|pause|agnhost|busybox|nginx|nautilus|kitten|nonewprivs|nonroot|glibc-dns-testing|sample-apiserver')
  "$REPO/e2e/sandbox/cluster.sh" "$CLUSTER" inside serve_downloads $REGISTRY_PORT &
  eventually curl --silent --fail "http://$NODE_IP:$REGISTRY_PORT"
}

# listed_images NAMES: the references under which the suite asks for them.
listed_images() { "$SUITE/e2e.test" --list-images | grep -E "^registry.k8s.io/(e2e-test-images/)?($1):" | sort -u; }

# start_node N: pods reach those of the other worker by a route, with their own addresses.
start_node() {
  local other=$((WORKERS[0] + WORKERS[1] - $1)) on=(in_sandbox host_exec "$1")
  in_sandbox kubeadm_host_up "$1" "worker-$1" "$(pod_range "$1")"
  in_sandbox use_containerd_2 "$1" "http://$NODE_IP:$REGISTRY_PORT"
  "${on[@]}" sed -i 's/"ipMasq": true/"ipMasq": false/' /etc/cni/net.d/10-pods.conflist
  "${on[@]}" ip route add "$(pod_range $other)" via "10.250.0.$other"
  "${on[@]}" iptables -t nat -A POSTROUTING -s 10.245.0.0/16 ! -d 10.245.0.0/16 -j MASQUERADE
  join_host demo "$1" "worker-$1"
}

scenario() {
  local number store=
  install_chart
  restricted_namespace "$NAMESPACE"
  if [[ ${STORE:-} == shared ]]; then
    host apply -f - >/dev/null <<<"{apiVersion: matryoshka.onmetal.de/v1alpha1, kind: Etcd, metadata: {name: pool},
      spec: {version: $ETCD_VERSION, sharedWith: [$NAMESPACE]}}"
    store='etcd: {shared: {name: pool}}'
  fi
  control_plane demo "version: $KUBE_VERSION, expose: {type: NodePort, host: $NODE_IP}, addons: {$KUBE_PROXY}, $store"
  start_registry
  await_up_to_date demo
  for number in "${WORKERS[@]}"; do start_node "$number"; done
  await_system_pods
  step "Kubernetes $KUBE_VERSION has two workers"
  run_suite
  # The tests' own Secrets and tokens are in the API server's log, so the search for leaks must not see it.
  host delete controlplane demo --cascade=foreground >/dev/null
}

run_suite() {
  local status=0 skip
  skip=$(sed -n 's/^test: //p' "$REPO/e2e/conformance/cannot-run.txt" | paste -sd'|')
  rm -rf "$REPORTS"
  mkdir -p "$REPORTS"
  "$SUITE/ginkgo" --procs $PROCESSES --label-filter Conformance --focus "${FOCUS:-.}" ${skip:+--skip "$skip"} --timeout 4h \
    --no-color --silence-skips --json-report report.json --output-dir "$REPORTS" "$SUITE/e2e.test" -- \
    --kubeconfig "$WORK/demo.conf" --kubectl-path "$SUITE/kubectl" --provider skeleton --disable-log-dump >"$REPORTS/log" 2>&1 || status=$?
  jq -r '[.[].SpecReports[] | select(.LeafNodeType == "It" and (.LeafNodeText | contains("[Conformance]")))]
    | (.[] | select(.State | IN("passed", "skipped") | not) | "\(.State): \(.ContainerHierarchyTexts | join(" ")) \(.LeafNodeText)"),
      "conformance: " + (group_by(.State) | map("\(length) \(.[0].State)") | join(", ")) + " of \(length)"' "$REPORTS/report.json"
  ((status == 0)) || die "the suite failed; see ${REPORTS#"$REPO/"}/log"
}
