# shellcheck shell=bash
# Three hosts become a kubeadm cluster, which is reconfigured and upgraded, and outlives its first host.

. "$REPO/e2e/hosts.sh"
MASTERS=(21 22 23)

prepare() {
  prepare_hosts
  "$REPO/scripts/tools.sh" "etcd-$(etcd_for "$OLD_VERSION")" "etcd-$ETCD_VERSION"
}

clean_up() {
  local number
  abandon_machines
  for number in "${MASTERS[@]}"; do in_sandbox host_down "$number"; done
}

# through N ARGUMENT...: kubectl with the published credentials, to that host's API server.
through() { outside metal --server "https://10.250.0.$1:6443" --request-timeout 20s "${@:2}"; }

hosts() { printf '{ip: 10.250.0.%s, username: admin, credentialsSecret: {name: key}}, ' "$@"; }

replicas() { host get cluster metal -o json | jq -r "[.status.components[].replicas.$1] | join(\" \")"; }

settled() { prints Running standing cluster/metal && prints "$1 $1 $1 $1" replicas available; }

scenario() {
  local number PATIENCE=900
  install_chart
  restricted_namespace "$NAMESPACE"
  # kubeadm installs the first and the last of these, and etcd allows that upgrade only from the second.
  KEY_TYPE=rsa offer_downloads registry.k8s.io/etcd:{3.6.8,3.6.11,3.7.0}-0 \
    registry.k8s.io/kube-{apiserver,controller-manager,scheduler}:v{"$OLD_VERSION","$KUBE_VERSION"}
  for number in "${MASTERS[@]}"; do
    in_sandbox bare_host_up "$number"
    add_sudoer "$number"
    on "$number" sh -c 'echo "admin ALL=(ALL) NOPASSWD:ALL" >/etc/sudoers.d/admin'
    authorize_key "$number" /home/admin
  done
  traces 23 >"$WORK/before"

  step "three hosts become a cluster"
  # Our CoreDNS is too old for kubeadm's settings, so its pods, three in a rollout, are never ready.
  # nf_conntrack_max is machine-wide.
  devops Cluster metal "clusterType: baremetal, version: $OLD_VERSION, machines: [$(hosts "${MASTERS[@]}")], $HOST_SETTINGS,
    clusterCIDR: 10.245.0.0/16, features: {enableMasterSchedule: true, files: [$NETWORK_FILE]}, upgrade: {strategy: {maxUnready: 3}},
    kubeadm: {KubeProxyConfiguration: {oomScoreAdj: 0, conntrack: {maxPerCore: 0}}}"
  eventually settled 3
  outside metal wait --for condition=Ready nodes --all --timeout 120s >/dev/null
  outside metal create configmap kept >/dev/null
  expect "$(secret_file metal-ca tls.crt)" on 23 cat /etc/kubernetes/pki/ca.crt
  expect "$(secret_file metal-ca tls.crt | base64 -w0)/" field clustercredential/metal '.caCert}/{.caKey'

  reconfiguring
  step "an upgrade; a skipped minor is refused"
  patch cluster/metal 'spec: {version: 1.38.0}'
  eventually prints 'Running: VersionRefused: *skips a minor*' standing cluster/metal
  patch cluster/metal "spec: {version: $KUBE_VERSION}"
  # The hosts take it in turn.
  PATIENCE=$((PATIENCE * ${#MASTERS[@]})) eventually prints "v$KUBE_VERSION" field cluster/metal .status.version
  eventually settled 3
  expect '3 3 3 3' replicas updated
  for number in "${MASTERS[@]}"; do
    expect '*etcd/manifests/3.6.11-0*etcd/manifests/3.7.0-0*' grep "^10.250.0.$number " "$MATRYOSHKA_CACHE/clusters/$CLUSTER/logs/downloads.log"
  done
  losing_the_first

  step "deleting the Cluster leaves its hosts running, and the same manifest takes them back"
  host get cluster metal -o json | jq '{apiVersion, kind, metadata: {name: .metadata.name}, spec}' >"$WORK/metal.json"
  host delete cluster metal --timeout "${PATIENCE}s" >/dev/null
  expect configmap/kept through 23 get configmap kept -o name
  expect '*Machine.metal-10-250-0-23.HostKept: *10.250.0.23 keeps running*' matryoshka doctor
  host create -f "$WORK/metal.json" >/dev/null
  eventually settled 2
  expect configmap/kept through 22 get configmap kept -o name

  step "under deletionPolicy Delete, it leaves the hosts as they were"
  patch cluster/metal 'spec: {deletionPolicy: Delete}'
  eventually settled 2
  host delete cluster metal --timeout "${PATIENCE}s" >/dev/null
  diff "$WORK/before" <(traces 23)
}

serial() { on "$1" sha256sum /etc/kubernetes/pki/apiserver.crt /etc/kubernetes/pki/etcd/peer.crt /etc/kubernetes/scheduler.conf; }

reconfiguring() {
  step "a flag that the API server refuses is taken back on the first host that tries it"
  patch cluster/metal 'spec: {apiServerExtraArgs: {no-such-flag: x}}'
  eventually prints '*StepFailed: *EnsureRebuildControlPlane: *old ones are back*no-such-flag*' standing cluster/metal
  eventually prints '3 3 3 3' replicas available

  step "a new flag and a new name reach every host, and so do new certificates"
  local before
  before=$(serial 23)
  patch cluster/metal 'spec: {publicAlternativeNames: [metal.test], apiServerExtraArgs: {no-such-flag: null, event-ttl: 2h}}'
  eventually prints '3' count_flags
  eventually settled 3
  expect configmap/kept through 23 --tls-server-name metal.test get configmap kept -o name
  expect '' comm -12 <(sort <<<"$before") <(serial 23 | sort)
}

count_flags() { through 21 -n kube-system get pods -l component=kube-apiserver -o yaml | grep -c -- --event-ttl=2h; }

losing_the_first() {
  step "with the first host stopped, the cluster reads and writes"
  in_sandbox host_down 21
  echo '{apiVersion: v1, kind: ConfigMap, metadata: {name: later}}' >"$WORK/later.yaml"
  eventually through 22 apply -f "$WORK/later.yaml"
  expect $'configmap/kept\nconfigmap/later' through 23 get configmap kept later -o name
  eventually prints 'Running: Unreachable: Machine "metal-10-250-0-21": *' standing cluster/metal
  expect 'Ready: *' readiness cluster/metal
  through 22 run late --image "$CURL_IMAGE" --restart Never --overrides '{"spec": {"nodeName": "10.250.0.23"}}' --command -- true >/dev/null
  eventually prints Succeeded through 22 get pod late -o 'jsonpath={.status.phase}'

  step "taken out of the spec, the dead host leaves etcd and the cluster"
  host annotate machine metal-10-250-0-21 matryoshka.onmetal.de/deletion-timeout=30s >/dev/null
  patch cluster/metal "spec: {machines: [$(hosts 22 23)]}"
  eventually prints $'node/10.250.0.22\nnode/10.250.0.23' through 22 get nodes -o name
  eventually settled 2
  expect '*10.250.0.2[23]:2380*10.250.0.2[23]:2380*' members
  expect 2 grep -c . <(members)
}

members() {
  local key
  for key in ca.crt tls.crt tls.key; do secret_file metal-etcd-client $key >"$WORK/$key"; done
  "$ETCD_PROGRAMS/etcdctl" --endpoints https://10.250.0.22:2379 --cacert "$WORK/ca.crt" --cert "$WORK/tls.crt" --key "$WORK/tls.key" member list
}
