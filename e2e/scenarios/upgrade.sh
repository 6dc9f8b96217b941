# shellcheck shell=bash
# A ControlPlane with two API servers and three members goes through every minor of Kubernetes and etcd, while a client writes.

STEPS=$(for minor in 1.35 1.36 1.37; do kubernetes_patch $minor; done)
FROM=$(kubernetes_patch 1.34)

prepare() {
  local version
  for version in $FROM $STEPS; do load_control_plane_images "$version"; done
  load_etcd_image "$(etcd_patch 3.5)"
  load_images "$CURL_IMAGE"
}

# asks_for VERSION PATTERN: the pattern is that of the condition that follows.
asks_for() {
  patch controlplane/demo "spec: {version: $1}"
  eventually prints "$2" condition UpToDate controlplane/demo
}

# asks_for_etcd MINOR PATTERN
asks_for_etcd() {
  patch controlplane/demo "spec: {etcd: {managed: {version: $(etcd_patch "$1")}}}"
  eventually prints "$2" condition UpToDate controlplane/demo
}

versions() { pods "$1" '.metadata.labels["matryoshka.onmetal.de/version"]'; }

running_servers() { pods kubeapiserver-demo 'select(.status.phase == "Running").metadata.labels["matryoshka.onmetal.de/version"]'; }

scenario() {
  install_chart
  restricted_namespace "$NAMESPACE"
  control_plane demo "version: $FROM, replicas: 2, etcd: {managed: {replicas: 3, version: $(etcd_patch 3.5)}}"
  await_up_to_date demo
  expect '*/demo*/demo-controller-manager*/demo-scheduler' host get poddisruptionbudgets -o name
  refusals
  local version
  for version in $STEPS; do
    upgrade_kubernetes "$version"
    case $version in
      1.35.*) upgrade_etcd 3.6 ;;
      1.36.*) upgrade_etcd 3.7 ;;
    esac
  done
  newer_backup
  no_way_back
}

refusals() {
  start_writer demo 30
  step "a downgrade and a skipped minor are refused"
  asks_for 1.33.4 "VersionRefused: *downgrade*v$FROM*"
  asks_for 1.36.0 'VersionRefused: *skips a minor*1.35 first'
  asks_for "$FROM" 'UpToDate: *'
  asks_for_etcd 3.7 'VersionRefused: etcd: *Upgrade etcd one minor at a time'
  asks_for_etcd 3.5 'UpToDate: *'
  expect 1 revision demo

  step "an old kubelet holds the upgrade"
  within demo create -f - >/dev/null <<<'{"apiVersion": "v1", "kind": "Node", "metadata": {"name": "old"},
    "status": {"nodeInfo": {"kubeletVersion": "v1.31.4"}}}'
  asks_for 1.35.999 'UpgradeHeld: *node "old" (v1.31.4)*'
  expect 1 revision demo

  step "new pods that don't start leave the old ones serving, and there is a way back"
  within demo delete node old >/dev/null
  eventually prints 'ImagePullFailed: API server: *v1.35.999*' condition UpToDate controlplane/demo
  expect 'Ready: *' readiness controlplane/demo
  asks_for "$FROM" 'UpToDate: *'
  expect_no_failed_write
}

upgrade_kubernetes() {
  step "to Kubernetes $1, the API servers first"
  start_writer demo 30
  asks_for "$1" 'Upgrading: *step 1 of 2*'
  eventually prints "*v$1*" versions kubecontrollermanager-demo-controller-manager
  expect "v$1 v$1" running_servers
  await_up_to_date demo
  expect_no_failed_write
  expect "v$1" field controlplane/demo .status.version
  expect "v$1 v$1" versions kubescheduler-demo-scheduler
  expect "*:v$1 $(core_dns_image "$1")" within demo -n kube-system get daemonset/kube-proxy deployment/coredns -o 'jsonpath={..image}'
}

upgrade_etcd() {
  step "to etcd $(etcd_patch "$1"), after a backup"
  start_writer demo 30
  platform scale deployment/matryoshka-backups --replicas 0 >/dev/null
  eventually prints '' platform get pods -l "$BACKUP_STORE" -o name
  asks_for_etcd "$1" '@(Upgrading|UpgradeHeld): etcd: spec.etcd.managed.version: * waits for a backup: *'
  expect "!($1.*)" field etcd/demo-etcd .spec.version
  platform scale deployment/matryoshka-backups --replicas 1 >/dev/null
  eventually prints "v$(etcd_patch "$1")" field etcd/demo-etcd .status.version
  await_up_to_date demo
  expect_no_failed_write
}

newer_backup() {
  step "an earlier etcd refuses its backup, with the cure"
  quietly matryoshka backup demo --name newest
  control_plane copy "version: $KUBE_VERSION, deletionPolicy: Delete, restoreFrom: {backup: newest, clone: true},
    etcd: {managed: {version: $(etcd_patch 3.6)}}"
  eventually prints "*made with etcd v$ETCD_VERSION*Set etcd's version to v$ETCD_VERSION*" readiness controlplane/copy
  patch controlplane/copy 'spec: {etcd: {managed: {version: null}}}'
  await_up_to_date copy
  quietly matryoshka delete copy --purge --yes
  host delete backup newest >/dev/null
}

no_way_back() {
  step "there is then no way back, not even by deleting it"
  asks_for "$FROM" "VersionRefused: *downgrade*v$KUBE_VERSION*"
  matryoshka delete demo >/dev/null
  control_plane demo "version: $FROM, etcd: {managed: {replicas: 3, version: $ETCD_VERSION}}"
  eventually prints 'VersionRefused: *' condition UpToDate controlplane/demo
  eventually prints "v$KUBE_VERSION" field kubeapiserver/demo .spec.version
  expect '*and so are*data-demo-etcd-0*demo-ca*' matryoshka delete demo --purge --yes
  expect configmap/kube-root-ca.crt host get pvc,secrets,configmaps -o name
}
