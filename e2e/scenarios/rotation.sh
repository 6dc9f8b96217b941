# shellcheck shell=bash
# Every root is replaced under load, with a Machine and a hand-joined worker, while the operator is killed in each stage.

. "$REPO/e2e/hosts.sh"
. "$REPO/e2e/backups.sh"
. "$REPO/e2e/client.sh"
MACHINE=10.250.0.11
LEAVES=(admin front-proxy-client kubelet-client etcd-client)

prepare() {
  prepare_hosts
  load_control_plane_images "$KUBE_VERSION"
}

clean_up() {
  abandon_machines
  in_sandbox host_down 11
  in_sandbox worker_down
}

tenant() { within demo "$@"; }

stage() { field controlplane/demo .status.rotation.stage; }

ready_since() { tenant get nodes -o 'jsonpath={range .items[*].status.conditions[?(@.type=="Ready")]}{.status}@{.lastTransitionTime} {end}'; }

# The watch ends whenever an API server restarts.
watch_readiness() {
  while true; do
    tenant get nodes --watch --request-timeout 0 -o json 2>/dev/null | jq -r --unbuffered \
      '.metadata.name as $node | .status.conditions[] | select(.type == "Ready") | "\($node) \(.status) \(.message)"' || true
  done >"$WORK/readiness"
}

# A kubelet that restarts may report its node before it has finished starting. Any restart does that if the API is a little slow.
STARTING='CSINode is not yet initialized|container runtime status check may not have completed yet|PLEG is not healthy: pleg has yet to be successful'

faults_of_nodes() { matching -vE "^[^ ]+ (True .*|False [[]?(($STARTING)(, )?)+[]]?)$" "$WORK/readiness"; }

exec_works() {
  expect here tenant exec token-user -- echo here
  expect here tenant exec managed -- echo here
}

set_up() {
  install_chart
  restricted_namespace "$NAMESPACE"
  offer_downloads "docker.io/library/matryoshka:$IMAGE_TAG"
  control_plane demo "version: $KUBE_VERSION, replicas: 2, etcd: {managed: {replicas: 3}}, $NODE_PORT, rotation: {tokenOverlap: 10m},
    addons: {coreDNS: {replicas: 1}, $KUBE_PROXY}"
  in_sandbox equipped_host_up 11 "$KUBE_VERSION"
  authorize_key 11 /root
  devops Machine managed "clusterName: demo, machine: {ip: $MACHINE, credentialsSecret: {name: key}}, feature: {files: [$NETWORK_FILE]}, $HOST_SETTINGS"
  start_worker "$CURL_IMAGE"
  await_up_to_date demo
  join_worker demo
  eventually prints Running standing machine/managed
  await_system_pods
  tenant create -f "$REPO/e2e/worker/token-user.yaml" >/dev/null
  tenant run managed --image "$CURL_IMAGE" --overrides "{\"spec\": {\"nodeName\": \"$MACHINE\"}}" --command -- sleep 10000 >/dev/null
  tenant create -f - >/dev/null <<<'{apiVersion: v1, kind: Secret, type: kubernetes.io/service-account-token,
    metadata: {name: legacy, annotations: {kubernetes.io/service-account.name: default}}}'
  eventually tenant exec managed -- true
  eventually prints '*stale 200*' tenant logs token-user
  await_up_to_date demo
}

# save_credentials DIRECTORY
save_credentials() {
  local leaf
  mkdir "$1"
  for leaf in "${LEAVES[@]}"; do { secret_file "demo-$leaf" tls.crt; secret_file "demo-$leaf" tls.key; } >"$1/$leaf"; done
  worker cat /var/lib/kubelet/pki/kubelet-client-current.pem >"$1/node"
  tenant create token default --duration 24h >"$1/token"
  tenant get secret legacy -o 'go-template={{.data.token | base64decode}}' >"$1/legacy"
}

# verdicts DIRECTORY: what the servers make of those. etcd refuses in the handshake, and otherwise asks for gRPC.
verdicts() {
  local ask=(curl --silent --insecure --output /dev/null --write-out '%{http_code} ') api=https://$NODE_IP:30443/api etcd
  "${ask[@]}" --cert "$1/admin" "$api"
  "${ask[@]}" --cert "$1/node" "$api"
  "${ask[@]}" --cert "$1/front-proxy-client" --header 'X-Remote-User: somebody' "$api"
  "${ask[@]}" --oauth2-bearer "$(<"$1/token")" "$api"
  "${ask[@]}" --oauth2-bearer "$(<"$1/legacy")" "$api"
  "${ask[@]}" --cert "$1/kubelet-client" https://$MACHINE:10250/healthz
  etcd=$(field service/demo-etcd .spec.clusterIP):2379
  "${ask[@]}" --cert "$1/etcd-client" "https://$etcd/version" || refuses_certificate "$etcd" "$1/etcd-client"
}

# refuses_certificate ADDRESS FILE: TLS 1.3 refuses after the client's handshake has ended, so curl's exit code depends on timing.
refuses_certificate() {
  local answer
  answer=$(timeout 30 openssl s_client -quiet -connect "$1" -cert "$2" </dev/null 2>&1) || true
  [[ $answer == *"alert unknown ca"* ]] || die "$1 didn't refuse the certificate: $answer"
}

scenario() {
  set_up
  local nodes name accepted='200 200 200 200 200 200 415 '
  nodes=$(ready_since)
  expect 'True@* True@* ' ready_since
  watch_readiness &
  save_credentials "$WORK/old"
  expect "$accepted" verdicts "$WORK/old"
  expect_failure '*the CA of demo has not been rotated' matryoshka rotate demo --node-script
  start_client demo
  expect_failure '*Give --yes to go on' matryoshka rotate demo </dev/null
  matryoshka rotate demo --yes >"$WORK/rotate.log" 2>&1 &
  local command=$!

  for name in Trusting Moving Waiting Dropping; do
    POLL=0.5 wait_for 900 prints $name stage
    step "$name"
    # There the Machine's kubelet is restarting.
    [[ $name == Waiting ]] || exec_works
    kill_operator
    expect_no_failure_so_far
    # The kubelets restart in this stage alone.
    if [[ $name == Waiting ]]; then
      move_worker
      eventually prints 'True@* True@* ' ready_since
      nodes=$(ready_since)
    fi
    expect '' faults_of_nodes
    expect "$nodes" ready_since
  done
  wait $command || die "$(cat "$WORK/rotate.log")"
  expect '*Rotated ca, etcd-ca, front-proxy-ca, service-account-key, encryption-key.' cat "$WORK/rotate.log"
  await_up_to_date demo
  await_system_pods
  exec_works
  stop_client demo
  expect '' faults_of_nodes
  expect "$nodes" ready_since
  expect '' tenant get events --field-selector reason=NodeNotReady,source=node-controller -o name
  expect Running standing machine/managed
  # A 429 is a server that is shutting down, and client-go asks again.
  tenant logs token-user >"$WORK/token-user"
  expect '' matching -vE '^(rereading|stale) (200|429)$' "$WORK/token-user"
  step "no node had a fault, and the pod's $(tenant logs token-user | wc -l) requests were served"

  step "what the old keys signed is refused, and nothing trusts them"
  expect '401 401 401 401 401 401 000 ' verdicts "$WORK/old"
  eventually prints '?*.?*' tenant get secret legacy -o 'go-template={{.data.token | base64decode}}'
  save_credentials "$WORK/new"
  expect "$accepted" verdicts "$WORK/new"
  local authority
  authority=$(secret_file demo-ca tls.crt)
  expect "$authority" worker cat /etc/kubernetes/pki/ca.crt
  expect "$authority" tenant get configmap kube-root-ca.crt -o 'jsonpath={.data.ca\.crt}'
  expect "$authority" tenant -n kube-system get configmap extension-apiserver-authentication -o 'jsonpath={.data.client-ca-file}'

  step "a host joins the cluster afterwards"
  host delete machine/managed --timeout "${PATIENCE}s" >/dev/null
  devops Machine again "clusterName: demo, machine: {ip: $MACHINE, credentialsSecret: {name: key}}, feature: {files: [$NETWORK_FILE]}, $HOST_SETTINGS"
  eventually prints Running standing machine/again
}

move_worker() {
  eventually prints '\["worker"\]' field controlplane/demo .status.rotation.nodes
  eventually tenant exec managed -- true
  exec_works
  expect "Rotating: *the nodes worker have the old CA*matryoshka rotate demo -n $NAMESPACE --node-script*" condition UpToDate controlplane/demo
  expect '200 200 200 200 200 401 415 ' verdicts "$WORK/old"
  matryoshka rotate demo --node-script >"$WORK/move.sh"
  # The second time finds nothing to do.
  expect 'Node worker has the new CA' worker bash <"$WORK/move.sh"
  local kubelet
  kubelet=$(worker pgrep -x kubelet)
  expect 'Node worker has the new CA' worker bash <"$WORK/move.sh"
  expect "$kubelet" worker pgrep -x kubelet
  eventually prints 'Rotating: rotating, step 3 of 4, Waiting: old service-account tokens *' condition UpToDate controlplane/demo
  step "  both nodes have moved"
}
