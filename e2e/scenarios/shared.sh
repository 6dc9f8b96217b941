# shellcheck shell=bash
# Three tenants on one etcd of another namespace. Whatever happens to one, the others' keys and watches stay.

. "$REPO/e2e/backups.sh"
STORES=shared-stores
SHARED="etcd: {shared: {namespace: $STORES, name: pool}}"

prepare() {
  needs_node "it dials etcd from the node"
  "$REPO/scripts/tools.sh" "etcd-$ETCD_VERSION"
  load_etcd_image "$PACKAGED_ETCD"
  load_etcd_image "$(etcd_patch 3.5)"
  load_control_plane_images "$KUBE_VERSION"
}

clean_up() {
  unprotect_stores 2>/dev/null || true
  kubectl delete namespace "$NAMESPACE" shared-guest "$STORES" --ignore-not-found --timeout "${PATIENCE}s" >/dev/null
}

unprotect_stores() { kubectl --namespace $STORES annotate --overwrite etcds --all matryoshka.onmetal.de/protected=false >/dev/null; }

# make_store NAME SPEC
make_store() {
  kubectl --namespace $STORES apply -f - >/dev/null <<<"{apiVersion: matryoshka.onmetal.de/v1alpha1, kind: Etcd, metadata: {name: $1}, spec: {$2}}"
}

# store ARGUMENT...: etcdctl as the store's owner.
store() { "$CLI" --namespace $STORES etcdctl pool -- "$@" </dev/null; }

# as_tenant CONTROL_PLANE ARGUMENT...: etcdctl with its API server's certificate.
as_tenant() {
  local secret file
  secret=$(field "kubeapiserver/$1" .spec.etcd.keySecret.name)
  for file in tls.crt tls.key; do secret_file "$secret" $file >"$WORK/$file"; done
  "$ETCD_PROGRAMS/etcdctl" --endpoints "https://$(NAMESPACE=$STORES field service/pool .spec.clusterIP):2379" \
    --insecure-skip-tls-verify --cert "$WORK/tls.crt" --key "$WORK/tls.key" "${@:2}"
}

prefix() { field "controlplane/$1" '.status.sharedKeys[0].prefix'; }

count() { store get --prefix "$1" --keys-only --limit 1 -w json | jq '.count // 0'; }

# Each key with its value and revision, but for those that a cluster at rest renews or lets expire.
keys() {
  store get --prefix "$(prefix "$1")" -w json |
    jq -c '.kvs[] | .key |= @base64d | select(.key | test("/(leases|masterleases|peerserverleases|events)/") | not)'
}

answer_of() { field "controlplane/$1" .status.lastRequest.message; }

# Straight to the Service, so that nothing reconnects.
watch_notes() {
  admin "$1" --no-buffer --connect-to "::$(field "service/$1" .spec.clusterIP):6443" \
    'https://kubernetes/api/v1/namespaces/default/configmaps?watch&labelSelector=note' >"$WORK/$1.watch"
}

# undisturbed NOTE: the neighbours' keys are as they were, and the watches that began at the start still deliver.
undisturbed() {
  local name
  for name in two three; do
    keys $name >"$WORK/keys"
    diff "$WORK/$name.keys" "$WORK/keys" | cut -c-200
    note $name "$1"
    eventually grep "\"name\":\"$1\"" "$WORK/$name.watch"
    keys $name >"$WORK/$name.keys"
  done
}

scenario() {
  install_chart --set networkPolicies.enabled=true
  restricted_namespace "$NAMESPACE"
  restricted_namespace $STORES
  moving_in
  apart
  restoring
  moving
  deleting
  without_the_store
}

moving_in() {
  step "a store takes only the namespaces that it names"
  make_store pool "version: $PACKAGED_ETCD"
  control_plane one "version: $KUBE_VERSION, deletionPolicy: Delete, $SHARED"
  eventually prints 'NotShared: spec.etcd.shared: *' readiness controlplane/one
  kubectl --namespace $STORES patch etcd/pool --type merge --patch "spec: {sharedWith: [$NAMESPACE, shared-g*]}" >/dev/null
  step "and none while its etcd lets tenants get around their roles"
  eventually prints "NotShared: *etcd v$PACKAGED_ETCD lets one tenant read and write*" readiness controlplane/one
  NAMESPACE=$STORES eventually prints 'VersionRefused: spec.sharedWith: *' condition Stalled etcd/pool
  NAMESPACE=$STORES patch etcd/pool 'spec: {version: null}'
  local name
  # With no node, CoreDNS's Deployment would give up after ten minutes, which is a change of keys.
  for name in two three; do control_plane $name "version: $KUBE_VERSION, addons: {coreDNS: {enabled: false}}, $SHARED"; done
  for name in one two three; do
    await_up_to_date $name
    note $name "of-$name"
  done
  NAMESPACE=$STORES await_ready etcd/pool
  expect '' host get etcds,pvc -o name
  within one create secret generic sealed --from-literal word=open-sesame >/dev/null
  for name in two three; do
    watch_notes $name &
    keys $name >"$WORK/$name.keys"
  done
}

apart() {
  step "one's credentials reach its own keys alone"
  expect '*/configmaps/default/of-one*' as_tenant one get --prefix "$(prefix one)" --keys-only
  expect_failure '*permission denied*' as_tenant one get --prefix "$(prefix two)"
  expect_failure '*permission denied*' as_tenant one get --prefix /
  expect_failure '*permission denied*' as_tenant one put "$(prefix two)key" value
  expect_failure '*permission denied*' as_tenant one del --prefix "$(prefix two)"
  expect_failure '*permission denied*' as_tenant one user list
  expect_failure '*permission denied*' as_tenant one snapshot save "$WORK/snapshot"
  expect '*--etcd-compaction-interval=0s*' field deployment/one '.spec.template.spec.containers[*].command'
  undisturbed tried
}

sealed() { within "$1" get secret sealed -o 'go-template={{.data.word | base64decode}}'; }

revision_of_store() { store endpoint status -w json | jq '.[0].Status.header.revision'; }

restoring() {
  step "a restore and a clone go by key dump, and neither bump nor compact the store"
  local before
  before=$(revision_of_store)
  quietly matryoshka backup one
  note one later
  quietly matryoshka restore one --yes
  expect of-one notes one

  step "lost keys are never taken for a new cluster, nor backed up"
  store del --prefix "$(prefix one)" >/dev/null
  eventually prints "DataLost: the tenant's keys are gone*" readiness controlplane/one
  backup of-nothing one
  eventually prints 'JobFailed: *data in the shared etcd is lost*' readiness backup/of-nothing
  host delete backup of-nothing >/dev/null
  quietly matryoshka restore one --yes --no-save
  expect of-one notes one
  expect open-sesame sealed one
  quietly matryoshka clone one copy
  expect of-one notes copy
  expect open-sesame sealed copy
  (($(revision_of_store) < before + 100000)) || die "the revision was bumped"
  quietly store get --rev "$before" key
  undisturbed restored

  step "purging the clone takes its keys"
  before=$(prefix copy)
  quietly matryoshka delete copy --purge --yes
  expect 0 count "$before"
}

moving() {
  step "a move to a store that refuses it stops nothing"
  local old
  old=$(prefix one)
  patch controlplane/one 'spec: {etcd: {shared: {name: absent}}}'
  eventually prints 'NotShared: *' condition UpToDate controlplane/one
  note one refused
  await_ready controlplane/one

  step "one change moves it to an etcd of its own, while the operator is killed"
  patch controlplane/one 'spec: {etcd: {shared: null, managed: {storage: {size: 2Gi}}}}'
  eventually prints '*"stage": "[SL]*' field configmap/one-record .data.record\\.json
  kill_operator
  await_up_to_date one
  expect "Moved to the control plane's own etcd*" answer_of one
  expect 'of-one refused' notes one
  expect 0 count "$old"
  note one own
  undisturbed moved-out

  step "a move to a shared store must be forced while there are nodes, and says that the revision fell"
  make_store other "version: $ETCD_VERSION, sharedWith: [$NAMESPACE]"
  within one create -f - >/dev/null <<<'{apiVersion: v1, kind: Node, metadata: {name: watcher}}'
  patch controlplane/one "spec: {etcd: {managed: null, shared: {namespace: $STORES, name: other}}}"
  eventually prints 'InvalidSpec: spec.etcd.shared: the tenant has nodes*' condition UpToDate controlplane/one
  host annotate controlplane/one matryoshka.onmetal.de/force-move=true >/dev/null
  await_up_to_date one
  expect "Moved to the shared Etcd $STORES/other*revision fell*restart*" answer_of one
  expect '' host get etcds,pvc -o name
  note one other

  step "a move that is taken back once the API has stopped leaves the data where it was"
  patch controlplane/one 'spec: {etcd: {shared: {name: pool}}}'
  eventually prints '*"stage": "Saving*' field configmap/one-record .data.record\\.json
  patch controlplane/one 'spec: {etcd: {shared: {name: other}}}'
  await_up_to_date one
  expect 'spec.etcd has changed again' answer_of one
  expect other field controlplane/one '.status.sharedKeys[*].name'
  expect 'of-one other own refused' notes one

  step "from one shared store to another"
  patch controlplane/one 'spec: {etcd: {shared: {name: pool}}}'
  await_up_to_date one
  expect "Moved to the shared Etcd $STORES/pool*" answer_of one
  expect 'of-one other own refused' notes one
  expect open-sesame sealed one
  expect '' "$CLI" --namespace $STORES etcdctl other -- get --prefix /tenants/ --keys-only </dev/null
  undisturbed moved-in
}

come_and_go_and_come_back() {
  control_plane guest "version: $KUBE_VERSION, $SHARED"
  await_up_to_date guest
  note guest retained
  quietly matryoshka delete guest
  control_plane guest "version: $KUBE_VERSION, $SHARED"
  await_up_to_date guest
  expect retained notes guest
}

deleting() {
  step "deletion removes exactly its keys, its user and its role"
  local old
  old=$(prefix one)
  host delete controlplane one >/dev/null
  expect 0 count "$old"
  expect 2 grep -c tenant- <(store user list)
  expect 2 grep -c tenant- <(store role list)
  undisturbed deleted

  step "under Retain the keys wait for the same name, and go with their namespace"
  restricted_namespace shared-guest
  NAMESPACE=shared-guest come_and_go_and_come_back
  kubectl delete namespace shared-guest >/dev/null
  expect 0 count /tenants/shared-guest/
  undisturbed namespace-deleted
}

without_the_store() {
  step "a tenant names its store's fault, and a purge says that it left the keys"
  NAMESPACE=$STORES patch etcd/pool 'spec: {asleep: true}'
  eventually prints "StoreNotReady: Etcd $STORES/pool is not ready (reason: Asleep)*" \
    condition EtcdReady controlplane/three
  expect_failure '*holds the data of a control plane*' kubectl --namespace $STORES delete etcd pool
  unprotect_stores
  kubectl --namespace $STORES delete etcd pool --cascade=foreground >/dev/null
  expect_failure "*couldn't be removed from*/tenants/$NAMESPACE/three/*" matryoshka delete three --purge --yes

  step "a store that is made anew has its data"
  make_store pool "sharedWith: [$NAMESPACE]"
  eventually prints '*of-two*' notes two
}
