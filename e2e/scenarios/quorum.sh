# shellcheck shell=bash
# etcd loses most of its volumes, and then all of them.

. "$REPO/e2e/backups.sh"

prepare() { prepare_backups; }

await_members() { eventually prints 'Ready: 3 of 3 members are healthy' readiness etcd/demo-etcd; }

scenario() {
  install_chart
  restricted_namespace "$NAMESPACE"
  quietly matryoshka create demo --version "$KUBE_VERSION" --etcd-replicas 3
  patch controlplane/demo "spec: {$MANUAL_ON_VOLUME}"
  await_members
  note demo a-saved
  quietly matryoshka backup demo --name saved
  note demo b-later
  local keys
  keys=$(root_keys demo)
  expect_failure '*is healthy*' matryoshka recover demo --yes

  step "the StatefulSet is deleted, and a new one adopts the running pods"
  local members owner
  members=$(pods etcd-demo-etcd .metadata.uid) owner=$(field statefulset/demo-etcd .metadata.uid)
  host delete statefulset demo-etcd >/dev/null
  eventually prints "!($owner)" field statefulset/demo-etcd .metadata.uid
  owner=$(field statefulset/demo-etcd .metadata.uid)
  eventually prints "$owner $owner $owner" pods etcd-demo-etcd '.metadata.ownerReferences[] | select(.controller).uid'
  await_members
  expect "$members" pods etcd-demo-etcd 'select(.metadata.deletionTimestamp | not).metadata.uid'

  step "two of three volumes are lost, and recovery keeps all that the survivor had"
  lose_volumes demo-etcd-{0,1}
  eventually prints "DataLost: etcd: 2 of 3 *matryoshka recover demo -n $NAMESPACE*" readiness controlplane/demo
  expect_failure '*Give --yes*' matryoshka recover demo </dev/null
  expect '*Rebuilt etcd from the data of demo-etcd-2. demo is ready.' matryoshka recover demo --yes
  expect 'a-saved b-later' notes demo
  await_members

  step "all three are lost, and the policy brings back the last backup"
  lose_volumes demo-etcd-{0,1,2}
  eventually prints 'DataLost: etcd: 3 of 3 *' readiness controlplane/demo
  patch controlplane/demo 'spec: {recoveryPolicy: Automatic}'
  eventually prints 'recoveryPolicy true Restored Backup "saved"' field controlplane/demo \
    '.status.lastRequest.token} {.status.lastRequest.succeeded} {.status.lastRequest.message'
  await_up_to_date demo
  expect a-saved notes demo
  expect "$keys" root_keys demo

  step "a new cluster of that name gets neither the old one's backup nor an empty etcd"
  matryoshka delete demo --purge --yes >/dev/null
  quietly matryoshka create demo --version "$KUBE_VERSION"
  patch controlplane/demo "spec: {$MANUAL_ON_VOLUME}"
  expect '' field controlplane/demo .status.lastBackup
  expect_failure '*is of another control plane*' matryoshka restore demo --backup saved --yes
  lose_volumes demo-etcd-0
  eventually prints 'DataLost: *' readiness controlplane/demo
  expect_failure '*no member has data, and there is no good backup*' matryoshka recover demo --yes
  eventually prints 'DataLost: *' readiness controlplane/demo
  patch backup/saved 'spec: {deletionPolicy: Delete}'
  eventually prints '*backup-files*' field backup/saved .metadata.finalizers
  host delete backup saved >/dev/null
  expect '' find "$(volume_of demo-backups)" -type f
}
