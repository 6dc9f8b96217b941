# shellcheck shell=bash
# When all of etcd's data is gone, only an ephemeral control plane starts empty.

prepare() { load_control_plane_images "$KUBE_VERSION"; }

tenant() { within demo "$@"; }

scenario() {
  install_chart
  restricted_namespace "$NAMESPACE"
  step "a misspelt StorageClass is named, and its claim is replaced once the field is removed"
  control_plane demo "version: $KUBE_VERSION, etcd: {managed: {storage: {storageClassName: typo}}}"
  eventually prints 'StorageUnavailable: etcd: *the host cluster has no StorageClass "typo"*' readiness controlplane/demo
  patch controlplane/demo 'spec: {etcd: null}'
  await_up_to_date demo

  step "a lost volume is reported, also by a control plane that is made anew"
  patch controlplane/demo 'spec: {etcd: {managed: {storage: {size: 2Gi}}}}'
  eventually prints "*spec.etcd.managed.storage.size: *can't shrink" condition FieldsIgnored controlplane/demo
  host delete pvc/data-demo-etcd-0 pod/demo-etcd-0 --wait=false >/dev/null
  eventually prints 'DataLost: etcd: 1 of 1 *matryoshka delete demo -n loss --purge' readiness controlplane/demo
  matryoshka delete demo >/dev/null
  expect_failure "*can't start*have lost their data*" matryoshka create demo --version "$KUBE_VERSION"
  matryoshka delete demo --purge --yes >/dev/null

  step "an ephemeral member is not restarted for a change, and a version that it can't take is refused"
  quietly matryoshka create demo --version "$KUBE_VERSION" --ephemeral
  tenant create configmap note >/dev/null
  patch controlplane/demo 'spec: {etcd: {managed: {version: 3.5.0, extraArgs: [--snapshot-count=5000]}}}'
  eventually prints 'VersionRefused: etcd: spec.etcd.managed.version: *' condition UpToDate controlplane/demo
  patch controlplane/demo 'spec: {etcd: {managed: {version: null}}}'
  await_up_to_date demo
  expect '*wait until you delete it*' condition FieldsIgnored controlplane/demo
  tenant get configmap note >/dev/null

  step "once its pod is gone, the control plane works again, empty"
  host delete pod demo-etcd-0 --now >/dev/null
  eventually prints 2 revision demo
  await_up_to_date demo
  expect_failure '*NotFound*' tenant get configmap note
  expect_working_controllers web
}
