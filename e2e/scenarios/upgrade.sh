# shellcheck shell=bash
# Changing the version of a ControlPlane with two API servers, while a client writes.

FROM=1.33.4

prepare() {
  load_control_plane_images $FROM
  load_control_plane_images "$KUBE_VERSION"
  load_images "$CURL_IMAGE"
}

# asks_for VERSION PATTERN: the pattern is that of the condition that follows.
asks_for() {
  patch controlplane/demo "spec: {version: $1}"
  eventually prints "$2" condition UpToDate controlplane/demo
}

versions() { pods "$1" '.metadata.labels["matryoshka.onmetal.de/version"]'; }

scenario() {
  install_chart
  restricted_namespace "$NAMESPACE"
  matryoshka create demo --version $FROM --replicas 2 2>/dev/null >/dev/null
  await_up_to_date demo
  expect '*/demo*/demo-controller-manager*/demo-scheduler' host get poddisruptionbudgets -o name
  start_writer demo 30

  step "a downgrade and a skipped minor are refused"
  asks_for 1.32.3 "VersionRefused: *downgrade*v$FROM*"
  asks_for 1.35.0 'VersionRefused: *skips a minor*1.34 first'
  expect 1 revision demo

  step "an old kubelet holds the upgrade"
  within demo create -f - >/dev/null <<<'{"apiVersion": "v1", "kind": "Node", "metadata": {"name": "old"},
    "status": {"nodeInfo": {"kubeletVersion": "v1.30.3"}}}'
  asks_for 1.34.999 'UpgradeHeld: *node "old" (v1.30.3)*'
  expect 1 revision demo

  step "new pods that don't start leave the old ones serving, and there is a way back"
  within demo delete node old >/dev/null
  eventually prints 'ImagePullFailed: API server: *v1.34.999*' condition UpToDate controlplane/demo
  expect 'Ready: *' readiness controlplane/demo
  asks_for $FROM 'UpToDate: *'
  expect_no_failed_write

  step "$FROM to $KUBE_VERSION, the API servers first"
  start_writer demo 30
  asks_for "$KUBE_VERSION" 'Upgrading: *step 1 of 2*'
  eventually prints "*v$KUBE_VERSION*" versions kubecontrollermanager-demo-controller-manager
  expect "v$KUBE_VERSION v$KUBE_VERSION" running_servers
  await_up_to_date demo
  expect_no_failed_write
  expect "v$KUBE_VERSION" field controlplane/demo .status.version
  expect "v$KUBE_VERSION v$KUBE_VERSION" versions kubescheduler-demo-scheduler
  expect "*:v$KUBE_VERSION" within demo -n kube-system get daemonset kube-proxy -o 'jsonpath={..image}'

  step "there is then no way back, not even by deleting it"
  asks_for $FROM "VersionRefused: *downgrade*v$KUBE_VERSION*"
  matryoshka delete demo >/dev/null
  control_plane demo "version: $FROM"
  eventually prints 'VersionRefused: *' condition UpToDate controlplane/demo
  eventually prints "v$KUBE_VERSION" field kubeapiserver/demo .spec.version
  expect '*and so are*data-demo-etcd-0*demo-ca*' matryoshka delete demo --purge
  expect configmap/kube-root-ca.crt host get pvc,secrets,configmaps -o name
}

running_servers() { pods kubeapiserver-demo 'select(.status.phase == "Running").metadata.labels["matryoshka.onmetal.de/version"]'; }
