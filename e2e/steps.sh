# shellcheck shell=bash
# What scenarios and the demo are made of. They run in the cluster, with NAMESPACE and WORK set.

CHART=$REPO/charts/matryoshka
PATIENCE=300
OPERATOR=app.kubernetes.io/name=matryoshka
GATEWAY=app.kubernetes.io/name=matryoshka-gateway
# shellcheck disable=SC2034 # for the scenarios
BACKUP_STORE=app.kubernetes.io/name=matryoshka-backups

step() { printf '%4ss  %s\n' "$SECONDS" "$*"; }

# kubectl for the host, in the scenario's namespace.
host() { kubectl --namespace "$NAMESPACE" "$@"; }

# kubectl for the chart's namespace.
platform() { kubectl --namespace matryoshka-system "$@"; }

# kubectl for the hosted control plane.
tenant() {
  kubectl --kubeconfig "$WORK/kubeconfig" --server "https://127.0.0.1:$TENANT_PORT" --cache-dir "$WORK/cache" \
    --request-timeout 20s "$@"
}

matryoshka() { "$CLI" --namespace "$NAMESPACE" "$@"; }

# within CONTROL_PLANE ARGUMENT...: kubectl for a ControlPlane.
within() { matryoshka connect "$1" -- kubectl --cache-dir "$WORK/cache" --request-timeout 20s "${@:2}"; }

# control_plane NAME SPEC_FIELDS
control_plane() {
  host apply -f - >/dev/null <<END
{apiVersion: matryoshka.onmetal.de/v1alpha1, kind: ControlPlane, metadata: {name: $1}, spec: {$2}}
END
}

# field OBJECT JSONPATH
field() { host get "$1" -o "jsonpath={$2}"; }

# secret_file SECRET KEY
secret_file() { host get secret "$1" -o "go-template={{index .data \"$2\" | base64decode}}"; }

patch() { host patch "$1" --type merge --patch "$2" >/dev/null; }

# ends_as success|failure PATTERN COMMAND...: whether the command ends so, and its whole output matches the shell pattern.
ends_as() {
  local output outcome=success
  output=$("${@:3}" 2>&1) || outcome=failure
  # shellcheck disable=SC2053 # it is a pattern
  [[ $outcome == "$1" && $output == $2 ]] ||
    { printf 'expected %s: %s\n     got %s: %s\n' "$1" "$2" $outcome "$output" >&2; return 1; }
}

# prints PATTERN COMMAND...
prints() { ends_as success "$@"; }

# fails_with PATTERN COMMAND...
fails_with() { ends_as failure "$@"; }

expect() { prints "$@" || die "unexpected result of: ${*:2}"; }

expect_failure() { fails_with "$@" || die "unexpected result of: ${*:2}"; }

# matching GREP_ARGUMENT...: grep, for which finding nothing is no failure.
matching() { grep "$@" || (($? == 1)); }

# quietly COMMAND...: its output is shown only if it fails.
quietly() { "$@" >"$WORK/output" 2>&1 || die "$* failed: $(cat "$WORK/output")"; }

eventually() { POLL=0.5 wait_for "$PATIENCE" "$@"; }

# condition TYPE OBJECT: its "Reason: message", if that speaks of the current spec.
condition() {
  host get "$2" -o json | jq -r --arg type "$1" 'select(.status.observedGeneration == .metadata.generation)
    | .status.conditions[] | select(.type == $type) | "\(.reason): \(.message)"'
}

readiness() { condition Ready "$1"; }

await_up_to_date() { eventually prints 'UpToDate: *' condition UpToDate "controlplane/$1"; }

await_ready() {
  local object
  for object; do eventually prints 'Ready: *' readiness "$object"; done
}

# pods APP JQ: a value of each of a component's pods, on one line.
pods() { host get pods -l "matryoshka.onmetal.de/app=$1" -o json | jq -r "[.items[] | $2] | join(\" \")"; }

# nodes_of APP: those of its pods that aren't stopping.
nodes_of() { pods "$1" 'select(.metadata.deletionTimestamp | not).spec.nodeName'; }

# count_nodes_of APP: how many nodes have a pod of it that is ready and isn't stopping.
count_nodes_of() {
  pods "$1" 'select((.metadata.deletionTimestamp | not) and .status.containerStatuses and all(.status.containerStatuses[]; .ready)).spec.nodeName' |
    tr ' ' '\n' | sort -u | grep -c .
}

revision() { field "deployment/$1" '.metadata.annotations.deployment\.kubernetes\.io/revision'; }

# restricted_namespace NAME
restricted_namespace() {
  kubectl apply -f - >/dev/null <<END
{apiVersion: v1, kind: Namespace, metadata: {name: $1, labels: {pod-security.kubernetes.io/enforce: restricted}}}
END
}

# as_account NAME: writes $WORK/NAME.conf, for a ServiceAccount of the namespace.
as_account() {
  kubectl config view --minify --flatten -o json | jq --arg token "$(host create token "$1")" '.users[0].user = {$token}' >"$WORK/$1.conf"
}

# operator_metrics [SELECTOR]: prints the metrics of the first operator pod that the label selector matches.
# shellcheck disable=SC2120 # some scenarios give a selector
operator_metrics() {
  local token
  token=$(platform get secret matryoshka-metrics -o 'go-template={{.data.token | base64decode}}')
  curl --silent --show-error --fail --oauth2-bearer "$token" \
    "http://$(platform get pods -l "$OPERATOR${1:+,$1}" -o 'jsonpath={.items[0].status.podIP}'):8080/metrics"
}

# install_chart [HELM_ARGUMENT...]
# shellcheck disable=SC2120 # some scenarios give arguments
install_chart() {
  restricted_namespace matryoshka-system
  helm upgrade --install matryoshka "$CHART" --namespace matryoshka-system --set "image.tag=$IMAGE_TAG" \
    --reset-values --wait --timeout "${PATIENCE}s" "$@" >/dev/null
  # Helm doesn't wait for the old operator to stop, and until then that one reconciles with the old values.
  eventually prints '' platform get pods -l $OPERATOR -o 'jsonpath={..metadata.deletionTimestamp}'
  kubectl api-resources >/dev/null # so that its cache has our category
  # Only one etcd is packaged, and it isn't our default.
  [[ $PROGRAMS != packaged ]] || eventually default_to_etcd "$ETCD_VERSION"
}

default_to_etcd() {
  kubectl apply -f - <<<"{apiVersion: matryoshka.onmetal.de/v1alpha1, kind: ControlPlaneClass, metadata: {name: packaged},
    spec: {default: true, defaults: {etcd: {managed: {version: $1}}}}}"
}

remove_chart() {
  helm uninstall matryoshka --namespace matryoshka-system --ignore-not-found --wait >/dev/null
  eventually prints '' platform get pods -l $OPERATOR -o name
}

# Helm keeps it, and the claims are the operator's.
remove_gateway() {
  platform delete deployments,services,poddisruptionbudgets -l $GATEWAY >/dev/null
  platform delete configmaps -l matryoshka.onmetal.de/gateway >/dev/null
}

remove_crds() {
  local kinds
  # The deletion of a CRD can hang for minutes if nobody has listed its objects yet.
  kinds=$(kubectl get --ignore-not-found -f "$REPO/crds" -o name | cut -d/ -f2 | paste -sd, -)
  [[ ! $kinds ]] || eventually kubectl get --all-namespaces "$kinds"
  kubectl delete --ignore-not-found -f "$REPO/crds" >/dev/null
}

restart_operator() {
  platform delete pods -l $OPERATOR --now >/dev/null
  platform rollout status deployment/matryoshka --timeout "${PATIENCE}s" >/dev/null
}

# signal_container SIGNAL NAMESPACE POD: its first container.
signal_container() {
  local found
  found=$(kubectl --namespace "$2" get "$3" -o 'jsonpath={.spec.nodeName} {.status.containerStatuses[0].containerID}')
  node_exec "${found% *}" ctr --namespace k8s.io tasks kill --signal "$1" "${found#* containerd://}"
}

# kill_container NAMESPACE POD: with no chance to clean up.
kill_container() { signal_container KILL "$@"; }

# The pod is then replaced, so that the kubelet's back-off doesn't grow. Returns once the new one leads.
kill_operator() {
  kill_container matryoshka-system "$(platform get pods -l $OPERATOR -o name)"
  restart_operator
  eventually prints '*"message":"ready"*' platform logs deployment/matryoshka
}

# restricted_pod NAME IMAGE VOLUME ARGUMENT...: runs the arguments once, with the volume at /volume.
restricted_pod() {
  printf '%s\0' "${@:4}" | jq -Rs --arg name "$1" --arg image "$2" --argjson volume "$3" '{
    apiVersion: "v1", kind: "Pod", metadata: {name: $name},
    spec: {
      restartPolicy: "Never", terminationGracePeriodSeconds: 1, volumes: [$volume + {name: "volume"}],
      securityContext: {runAsNonRoot: true, runAsUser: 65532, runAsGroup: 65532, seccompProfile: {type: "RuntimeDefault"}},
      containers: [{
        name: $name, image: $image, command: split("\u0000")[:-1], volumeMounts: [{name: "volume", mountPath: "/volume"}],
        securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: ["ALL"]}}}]}}' | host create -f - >/dev/null
}

# example_file PATH [VERSION]: a file of examples/, with the versions that are tested in place of the newest.
example_file() {
  local version=${2:-$KUBE_VERSION}
  sed -E "s/version: $NEWEST_VERSION/version: $version/; s|coreos/etcd:v[0-9.]+|coreos/etcd:v$(etcd_for "$version")|" "$REPO/examples/$1"
}

# example [VERSION]: the objects of examples/components, as one JSON List.
example() {
  local file
  for file in "$REPO"/examples/components/*.yaml; do echo ---; example_file "components/${file##*/}" "$@"; done |
    host create --dry-run=client -f - -o json | jq -s '{apiVersion: "v1", kind: "List", items: .}'
}

await_control_plane() {
  await_ready kubeapiserver/demo kubecontrollermanager/demo-controller-manager kubescheduler/demo-scheduler \
    kubeconfig/demo-admin
  (umask 077 && secret_file demo-admin-kubeconfig kubeconfig >"$WORK/kubeconfig")
  eventually tenant get serviceaccount default
}

# answer PATH [CURL_ARGUMENT...]: the status that the example's API server gives a client with no certificate.
answer() {
  secret_file demo-ca ca.crt >"$WORK/ca.crt"
  curl --silent --output /dev/null --write-out '%{http_code}' --cacert "$WORK/ca.crt" "${@:2}" \
    "https://127.0.0.1:$TENANT_PORT$1"
}

await_system_pods() {
  local workload
  for workload in daemonset/matryoshka-agent daemonset/kube-proxy deployment/coredns; do
    tenant -n kube-system rollout status $workload --timeout "${PATIENCE}s" >/dev/null
  done
}

scheduler_verdicts() { tenant get pods -l "app=$1" -o 'jsonpath={.items[*].status.conditions[0].reason}'; }

# The tenant has no node, so the proof of its scheduler is a verdict on each pod.
expect_working_controllers() {
  eventually tenant create deployment "$1" --image "$(pause_image "$KUBE_VERSION")" --replicas 2
  eventually prints "replicaset.apps/$1-*" tenant get replicasets -l "app=$1" -o name
  eventually prints 'Unschedulable Unschedulable' scheduler_verdicts "$1"
}

# A client that asks the API server's Service ten times a second, on a new connection each time.
start_polling() {
  host apply -f "$REPO/e2e/poller.yaml" >/dev/null
  eventually prints '*200*' host logs poller
}

has_polled() { (($(host logs poller | wc -l) >= $1)); }

expect_no_failed_poll() {
  eventually has_polled $(($(host logs poller | wc -l) + 10))
  host logs poller >"$WORK/answers"
  host delete pod poller --now >/dev/null
  expect 200 sort -u "$WORK/answers"
  step "all $(grep -c . "$WORK/answers") polled requests succeeded"
}
