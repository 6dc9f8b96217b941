# shellcheck shell=bash
# A worker that drops every inbound connection joins with stock kubeadm, and is fully usable through every exposure.

. "$REPO/e2e/worker/traefik.sh"
. "$REPO/e2e/workers.sh"
RECOVERY_SECONDS=15
ACCOUNT=/var/run/secrets/kubernetes.io/serviceaccount
# The kubelet renews a certificate of three minutes within about two.
SETTINGS="version: $KUBE_VERSION, addons: {$KUBE_PROXY},
  controllerManager: {extraArgs: [--cluster-signing-duration=3m]}"

prepare() {
  prepare_workers
  load_control_plane_images "$KUBE_VERSION"
}

# With SERVER set, through that API server's pod.
tenant() { outside "$TENANT" ${SERVER:+--server "$SERVER" --tls-server-name kubernetes} "$@"; }

clean_up() {
  in_sandbox worker_down
  remove_gateway
}

scenario() {
  install_chart_with_gateway
  restricted_namespace "$NAMESPACE"
  resolve_to_node "shared.$NAMESPACE.$DOMAIN" route.test ingress.test
  control_plane shared "$SETTINGS, replicas: 2, expose: {type: SharedGateway}"
  start_worker "$CURL_IMAGE" docker.io/alpine/socat:1.8.0.1
  head -c 100M /dev/urandom >"$WORK/big"

  step "through the gateway, with two API servers"
  join shared
  local certificate
  certificate=$(worker readlink /var/lib/kubelet/pki/kubelet-client-current.pem)
  expect 28 bash -c 'curl --silent --max-time 2 https://10.250.0.2:10250; echo $?'
  faults
  lost_agent
  step "the kubelet's certificate rotates"
  eventually has_another_certificate "$certificate"
  leave

  step "through a node port"
  control_plane port "$SETTINGS, expose: {type: NodePort, host: $NODE_IP}"
  join port
  leave

  step "through Traefik, by a TLSRoute"
  start_traefik
  control_plane proxied "$SETTINGS, expose: {type: TLSRoute, host: route.test, port: $TRAEFIK_PORT, parentRefs: [{name: traefik}]}"
  join proxied
  step "by an Ingress under a new name, while the kubelet goes on dialling the old one"
  patch controlplane/proxied 'spec: {expose: {type: Ingress, host: ingress.test, ingressClassName: nginx, parentRefs: null}}'
  eventually prints '*--server=ingress.test:*' tenant -n kube-system get daemonset matryoshka-agent -o yaml
  await_system_pods
  await_up_to_date proxied
  expect "ingress.networking.k8s.io/proxied" host get ingresses,tlsroutes -o name
  rm "$WORK/proxied.conf"
  everything_works
  expect '*server: https://route.test:*' worker cat /etc/kubernetes/kubelet.conf
  tenant run late --image "$CURL_IMAGE" --restart Never --command -- true >/dev/null
  eventually prints Succeeded tenant get pod late -o 'jsonpath={.status.phase}'
}

has_another_certificate() { [[ $(worker readlink /var/lib/kubelet/pki/kubelet-client-current.pem) != "$1" ]]; }

# join CONTROL_PLANE
join() {
  TENANT=$1
  await_up_to_date "$TENANT"
  expect 'NoNodes: *' condition TunnelReady "controlplane/$TENANT"
  join_worker "$TENANT"
  await_system_pods
  step "  joined"

  openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=served -keyout "$WORK/key" -out "$WORK/crt" \
    -addext subjectAltName=DNS:served.default.svc 2>/dev/null
  tenant create secret tls served --cert "$WORK/crt" --key "$WORK/key" >/dev/null
  sed "s|CA_BUNDLE|$(base64 -w0 "$WORK/crt")|" "$REPO/e2e/worker/workload.yaml" | tenant create -f - >/dev/null
  eventually prints 'TunnelReady: *' condition TunnelReady "controlplane/$TENANT"
  everything_works
}

leave() {
  worker kubeadm reset --force >/dev/null 2>&1
  matryoshka delete "$TENANT" --purge --yes >/dev/null
}

# Each path once, briefly: logs, exec, a pod's DNS and its way to the API, and a webhook.
paths_work() {
  prints 'tick *' tenant --request-timeout 3s logs client --tail 1 &&
    prints '*system:serviceaccount:default:default*' tenant --request-timeout 3s exec client -- sh -c "
      curl --silent --max-time 2 --cacert $ACCOUNT/ca.crt --oauth2-bearer \$(cat $ACCOUNT/token) --json '{}' \
        https://kubernetes.default.svc/apis/authentication.k8s.io/v1/selfsubjectreviews" &&
    fails_with '*the webhook was here*' tenant --request-timeout 3s create quota refused
}

streams_work() {
  local first follower forwarder port
  # Or the last round's port may be read before the new job has emptied the file.
  rm -f "$WORK/forwarded" "$WORK/back"
  first=$(tenant logs client --tail 1)
  tenant logs client --follow --tail 1 >"$WORK/followed" &
  follower=$!
  eventually grep -qx "tick $((${first#tick } + 15))" "$WORK/followed"

  tenant port-forward service/served :443 >"$WORK/forwarded" 2>&1 &
  forwarder=$!
  eventually grep -q 'Forwarding from 127' "$WORK/forwarded"
  port=$(sed -n 's/Forwarding from 127.0.0.1:\([0-9]*\).*/\1/p' "$WORK/forwarded")
  expect '*test.example/v1*' curl --silent --insecure "https://127.0.0.1:$port"
  pkill -P "$follower,$forwarder"

  tenant cp "$WORK/big" client:/tmp/big
  # Kubernetes loses the end of a long output if the command exits while the reader lags, as cp's may. It does so with the
  # tunnel off too, when none of our code is on the path. So this command waits for its input to end.
  # shellcheck disable=SC2094 # the left side waits for what the right one writes
  eventually cmp "$WORK/big" "$WORK/back" | tenant exec -i client -- sh -c 'cat /tmp/big -' >"$WORK/back"
  cmp "$WORK/big" "$WORK/back"
}

servers() { pods "kubeapiserver-$TENANT" 'select(.metadata.deletionTimestamp | not) | "https://\(.status.podIP):7443"'; }

everything_works() {
  local SERVER
  for SERVER in $(servers) ''; do
    eventually paths_work
    eventually prints '*test.example/v1*' tenant get --raw /apis/test.example/v1
    streams_work
  done
  expect '*test.example/v1*' tenant exec client -- curl --silent --insecure https://served
  step "  everything works, through the endpoint and through each API server"
}

# recovers WHAT COMMAND...: the clock stops with the first of three good rounds in a row.
recovers() {
  local started=$EPOCHREALTIME streak=0 took deadline=$((SECONDS + PATIENCE))
  "${@:2}" >/dev/null
  while ((streak < 3)); do
    if paths_work 2>"$WORK/failure"; then
      ((++streak > 1)) || took=$(jq -n "($EPOCHREALTIME - $started) * 10 | ceil / 10")
    else
      streak=0
      ((SECONDS < deadline)) || die "no recovery from $1: $(cat "$WORK/failure")"
    fi
  done
  step "$1: working again after $took s"
  expect true jq -n "$took <= $RECOVERY_SECONDS"
  eventually prints 2 field "deployment/$TENANT" .status.readyReplicas
  eventually prints 2 platform get deployment matryoshka-gateway -o 'jsonpath={.status.readyReplicas}'
  everything_works
}

kill_agent() {
  local id
  id=$(tenant -n kube-system get pods -l k8s-app=matryoshka-agent -o 'jsonpath={.items[0].status.containerStatuses[0].containerID}')
  worker ctr --namespace k8s.io tasks kill --signal KILL "${id#containerd://}"
}

faults() {
  local pod servers
  recovers "the agent is killed" kill_agent
  read -ra servers <<<"$(pods kubeapiserver-shared .metadata.name)"
  recovers "an API server is killed" kill_container "$NAMESPACE" "pod/${servers[0]}"
  recovers "an API server's pod is lost" host delete pod "${servers[1]}" --grace-period 1 --wait=false -o name
  # Both in turn, as either may carry the tunnels.
  for pod in $(platform get pods -l "$GATEWAY" -o name); do
    recovers "a gateway replica is killed" kill_container matryoshka-system "$pod"
  done
}

lost_agent() {
  eventually prints 'TunnelReady: *' condition TunnelReady controlplane/shared
  local started=$SECONDS
  tenant -n kube-system patch daemonset matryoshka-agent --patch 'spec: {template: {spec: {nodeSelector: {absent: node}}}}' >/dev/null
  eventually prints 'TunnelDown: *no node agent is connected*' condition TunnelReady controlplane/shared
  step "with the agent gone, the condition says so after $((SECONDS - started)) s"
  ((SECONDS - started <= 30))
  expect_failure '*no node agent is connected*' tenant logs client
  tenant -n kube-system patch daemonset matryoshka-agent --patch 'spec: {template: {spec: {nodeSelector: {absent: null}}}}' >/dev/null
  eventually prints 'TunnelReady: *' condition TunnelReady controlplane/shared
}
