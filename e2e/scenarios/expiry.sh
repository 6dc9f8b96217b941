# shellcheck shell=bash
# A ControlPlane whose leaves last five minutes outlives three renewals, and comes back after they have expired.

. "$REPO/e2e/backups.sh"
. "$REPO/e2e/client.sh"

prepare() {
  needs_node "its client dials the node"
  "$REPO/scripts/tools.sh" python
  load_control_plane_images "$KUBE_VERSION"
}

is_past() { jq -en --arg time "$1" 'now > ($time | fromdate) + 10'; }

expiry() { field controlplane/demo .status.certificatesExpireAt; }

has_rolled() { (($(revision demo) > $1)); }

renewals() { host events --for controlplane/demo | grep -c 'demo-apiserver.*due for renewal'; }

scenario() {
  install_chart
  restricted_namespace "$NAMESPACE"
  control_plane demo "version: $KUBE_VERSION, pki: {leafDuration: 5m}, $NODE_PORT"
  await_up_to_date demo
  local keys member round
  keys=$(root_keys demo) member=$(pods etcd-demo-etcd .metadata.uid)
  start_client demo
  for round in 1 2 3; do
    POLL=2 wait_for 300 prints $round renewals
    eventually has_rolled $round
    await_up_to_date demo
    step "renewal $round"
    expect_no_failure_so_far
  done
  stop_client demo
  for round in demo demo-controller-manager demo-scheduler; do expect 4 revision $round; done
  step "etcd has not restarted, and takes new connections"
  expect "$member 0" pods etcd-demo-etcd '.metadata.uid, .status.containerStatuses[0].restartCount'
  expect '*is healthy*' matryoshka etcdctl demo -- endpoint health

  note demo kept
  platform scale deployment/matryoshka --replicas 0 >/dev/null
  step "the operator is stopped until every leaf has expired"
  POLL=2 wait_for 400 is_past "$(secret_file demo-etcd-member tls.crt | openssl x509 -noout -enddate -dateopt iso_8601 | sed 's/.*=//; s/ /T/')"
  POLL=2 wait_for 400 is_past "$(expiry)"
  expect_failure '*certificate has expired*' outside demo get namespaces
  platform scale deployment/matryoshka --replicas 1 >/dev/null
  step "it is back"
  eventually prints 4 renewals
  await_up_to_date demo
  eventually prints kept notes demo
  expect "$keys" root_keys demo
  step "and so is the tenant"
}
