# shellcheck shell=bash
# A control plane that kubeadm made is taken over with its worker and its data, and then given back.

. "$REPO/e2e/workers.sh"
OLD=3
OLD_PKI=/etc/kubernetes/pki
ISSUER=https://issuer.test

prepare() {
  prepare_workers
  load_control_plane_images "$KUBE_VERSION"
}

old() { in_sandbox host_exec $OLD "$@"; }

# With the kubeconfig that kubeadm wrote.
tenant() { outside kubeadm --request-timeout 20s "$@"; }

clean_up() {
  in_sandbox worker_down
  in_sandbox host_down $OLD
}

# What workers and clients dial is a node port, which leads to the machine.
lead_to_machine() {
  host apply -f - >/dev/null <<END
{apiVersion: discovery.k8s.io/v1, kind: EndpointSlice, metadata: {name: machine, labels: {kubernetes.io/service-name: legacy}},
 addressType: IPv4, ports: [{port: 6443}], endpoints: [{addresses: [10.250.0.$OLD]}]}
END
}

found_with_kubeadm() {
  # shellcheck disable=SC2046 # a list of words
  in_sandbox kubeadm_host_up $OLD old 10.245.1.0/24 $(addon_images) "registry.k8s.io/etcd:$ETCD_VERSION-0" \
    registry.k8s.io/kube-{apiserver,controller-manager,scheduler}":v$KUBE_VERSION"
  # It reaches itself through the node port.
  ip link set host$OLD type bridge_slave hairpin on
  start_worker "$CURL_IMAGE"
  host apply -f - >/dev/null <<<'{apiVersion: v1, kind: Service, metadata: {name: legacy}, spec: {type: NodePort, ports: [{port: 6443, nodePort: 30443}]}}'
  lead_to_machine
  old install -D /dev/stdin $OLD_PKI/encryption.yaml <<END
apiVersion: apiserver.config.k8s.io/v1
kind: EncryptionConfiguration
resources: [{resources: [secrets], providers: [{aescbc: {keys: [{name: old, secret: $(openssl rand -base64 32)}]}}]}]
END
  old install /dev/stdin /kubeadm.yaml <<END
apiVersion: kubeadm.k8s.io/v1beta4
kind: ClusterConfiguration
kubernetesVersion: v$KUBE_VERSION
controlPlaneEndpoint: $NODE_IP:30443
networking: {serviceSubnet: 10.120.0.0/16, podSubnet: 10.245.0.0/16}
etcd: {local: {imageTag: $ETCD_VERSION-0}}
apiServer:
  extraArgs:
  - {name: etcd-prefix, value: /old}
  - {name: service-account-issuer, value: '$ISSUER'}
  - {name: encryption-provider-config, value: $OLD_PKI/encryption.yaml}
---
apiVersion: kubeproxy.config.k8s.io/v1alpha1
kind: KubeProxyConfiguration
conntrack: {maxPerCore: 0}
oomScoreAdj: 0
END
  old kubeadm init --config /kubeadm.yaml --ignore-preflight-errors all >"$WORK/kubeadm.log" 2>&1 || die "$(tail -n 30 "$WORK/kubeadm.log")"
  old cat /etc/kubernetes/admin.conf >"$WORK/kubeadm.conf"
  worker sh -c "$(old kubeadm token create --print-join-command) $KUBEADM_EXCEPTIONS" >"$WORK/kubeadm.log" 2>&1 || die "$(cat "$WORK/kubeadm.log")"
  eventually tenant get node/worker
  tenant wait --for condition=Ready node/worker --timeout "${PATIENCE}s" >/dev/null
}

# move_static_pods FROM TO
move_static_pods() { old sh -c "mv /etc/kubernetes/$1/kube-*.yaml /etc/kubernetes/$2/"; }

read_secret() { tenant get secret "$1" -o 'go-template={{.data.text | base64decode}}'; }

token_user() {
  curl --silent --cacert "$WORK/pki/ca.crt" --oauth2-bearer "$1" --json '{}' \
    "https://$NODE_IP:30443/apis/authentication.k8s.io/v1/selfsubjectreviews" | jq -r .status.userInfo.username
}

# The scheduler, the controller manager and the node all do their part.
expect_a_job_to_run() {
  tenant create job "$1" --image "$CURL_IMAGE" -- true >/dev/null
  tenant wait --for condition=Complete "job/$1" --timeout "${PATIENCE}s" >/dev/null
}

scenario() {
  install_chart
  restricted_namespace "$NAMESPACE"
  found_with_kubeadm
  eventually tenant get serviceaccount default
  tenant create secret generic before --from-literal text=kept >/dev/null
  tenant create -f "$REPO/e2e/worker/token-user.yaml" >/dev/null
  tenant wait --for condition=Ready pod/token-user --timeout "${PATIENCE}s" >/dev/null
  local token kubelet
  token=$(tenant create token default) kubelet=$(worker pgrep -x kubelet)
  step "kubeadm's cluster has a worker and data"

  take_over
  step "the old API server is gone, and the old kubeconfig, tokens and node work"
  expect kept read_secret before
  expect system:serviceaccount:default:default token_user "$token"
  expect_a_job_to_run hosted
  eventually prints 'TunnelReady: *' condition TunnelReady controlplane/hosted
  eventually prints $'* 200\n* 200\n* 200\n* 200' tenant logs token-user --tail 4
  expect "$NODE_IP:30443" tenant get endpointslice kubernetes -o 'jsonpath={.endpoints[*].addresses[*]}:{.ports[*].port}'
  expect "$kubelet" worker pgrep -x kubelet
  cmp "$WORK/pki/ca.crt" <(secret_file hosted-ca tls.crt)
  step "it needs the import no longer"
  patch controlplane/hosted 'spec: {import: null}'
  host delete secret keys >/dev/null
  await_up_to_date hosted
  eventually prints 'Encrypted: *' condition Encrypted controlplane/hosted
  tenant create secret generic after --from-literal text=new >/dev/null
  token=$(tenant create token default)

  give_back
  step "kubeadm's control plane has it back, with all that was written since"
  eventually prints new read_secret after
  expect kept read_secret before
  expect system:serviceaccount:default:default token_user "$token"
  expect_a_job_to_run returned
}

take_over() {
  old tar -C /etc/kubernetes -c pki | tar -C "$WORK" -x
  host create secret generic keys --from-file="$WORK"/pki/{ca.crt,ca.key,front-proxy-ca.crt,front-proxy-ca.key,sa.key,encryption.yaml} >/dev/null
  host create secret generic store --from-file={ca.crt="$WORK/pki/etcd/ca.crt",tls.crt="$WORK/pki/apiserver-etcd-client.crt",tls.key="$WORK/pki/apiserver-etcd-client.key"} >/dev/null
  sed "s/api.old.example/$NODE_IP/; s/port: 6443/port: 30443/; s/192.0.2.10/10.250.0.$OLD/; s|prefix: /registry|prefix: /old|; s/10.96.0.0.12/10.120.0.0\/16/
    s/10.244.0.0/10.245.0.0/; s|https://kubernetes.default.svc.cluster.local|$ISSUER|; s/# adoptService/adoptService/" <(example_file platform/import.yaml) | host apply -f - >/dev/null
  eventually prints kubeapiserver-hosted field service/legacy '.spec.selector.matryoshka\.onmetal\.de/app'
  step "the Service is taken over"
  host delete endpointslice machine >/dev/null
  move_static_pods manifests .
  eventually fails_with '' old pgrep -f '^kube-(apiserver|controller-manager|scheduler)'
  await_up_to_date hosted
}

give_back() {
  move_static_pods . manifests
  eventually prints ok curl --silent --cacert "$WORK/pki/ca.crt" "https://10.250.0.$OLD:6443/readyz"
  lead_to_machine
  matryoshka delete hosted --purge --yes >/dev/null
  patch service/legacy "$(field service/legacy '.metadata.annotations.matryoshka\.onmetal\.de/undo')"
  expect '' field service/legacy .spec.selector
}
