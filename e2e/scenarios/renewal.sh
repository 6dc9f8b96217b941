# shellcheck shell=bash
# A ControlPlane whose leaves last ten minutes outlives all of them, with no hand work and no failed request.

prepare() {
  load_control_plane_images "$KUBE_VERSION"
  load_images "$CURL_IMAGE"
}

is_past() { jq -en --arg time "$1" 'now > ($time | fromdate) + 40'; }

scenario() {
  install_chart
  restricted_namespace "$NAMESPACE"
  control_plane demo "version: $KUBE_VERSION, pki: {leafDuration: 10m}"
  await_up_to_date demo
  local expiry authority member
  member=$(pods etcd-demo-etcd .metadata.uid)
  expiry=$(field controlplane/demo .status.certificatesExpireAt) authority=$(secret_file demo-ca tls.crt)

  step "waiting for the renewal"
  POLL=2 wait_for 600 prints '*demo-apiserver*due for renewal*' host events --for controlplane/demo
  start_writer demo 30
  step "waiting for the first leaves to expire at $expiry, and for the operator to probe again"
  POLL=2 wait_for 600 is_past "$expiry"
  expect_no_failed_write
  expect 'UpToDate: *' condition UpToDate controlplane/demo
  expect "$authority" secret_file demo-ca tls.crt
  for deployment in demo demo-controller-manager demo-scheduler; do expect 2 revision $deployment; done

  step "etcd has not restarted, and takes new connections"
  expect "$member 0" pods etcd-demo-etcd '.metadata.uid, .status.containerStatuses[0].restartCount'
  expect '*is healthy*' matryoshka etcdctl demo -- endpoint health
  expect 'Ready: *' readiness etcd/demo-etcd
}
