# shellcheck shell=bash
# Secrets are encrypted in etcd, and stay readable through rotations, restores, a clone, and turning encryption on and off.

. "$REPO/e2e/backups.sh"
COUNT=100
# This is the last minor that refuses to rewrite a Secret whose namespace is gone.
OLD_VERSION=$(kubernetes_patch 1.36)

prepare() {
  needs_node "it reads etcd's volume"
  load_control_plane_images "$OLD_VERSION"
  load_control_plane_images "$KUBE_VERSION"
}

# make_secrets CONTROL_PLANE
make_secrets() {
  seq $COUNT | jq '{apiVersion: "v1", kind: "Secret", metadata: {name: "s-\(.)"}, stringData: {text: "confidential-\(.)"}}' |
    within "$1" create -f - >/dev/null
}

# readable CONTROL_PLANE: how many of them have their text.
readable() {
  within "$1" get secrets -o json | jq '[.items[] | select((.data.text // "" | @base64d) == "confidential-" + .metadata.name[2:])] | length'
}

stored_in_plain() { stored "$1" | matching -ac confidential-; }

stored() { matryoshka etcdctl "$1" -- get --prefix /registry/secrets/default/s- --print-value-only; }

# stored_with CONTROL_PLANE: how many values each key has encrypted.
stored_with() { stored "$1" | grep -aoE 'k8s:enc:secretbox:v1:[0-9a-f]+' | cut -d: -f5 | sort | uniq -c | xargs; }

keys() { secret_file "$1-encryption" encryption.yaml | sed -n 's/.* name: "\?\([0-9a-f]*\).*/\1/p' | xargs; }

on_volume() { matching -rlaF "$2" "$(volume_of "data-$1-etcd-0")" | wc -l; }

# expect_encrypted CONTROL_PLANE: with its one key.
expect_encrypted() {
  await_up_to_date "$1"
  eventually prints '+([0-9a-f])' keys "$1"
  await_up_to_date "$1"
  expect "$COUNT $(keys "$1")" stored_with "$1"
  expect $COUNT readable "$1"
  expect 'Encrypted: *' condition Encrypted "controlplane/$1"
}

scenario() {
  shopt -s extglob
  install_chart
  restricted_namespace "$NAMESPACE"
  control_plane demo "version: $OLD_VERSION, rotation: {tokenOverlap: 0s}"
  await_up_to_date demo
  step "it is on by default"
  make_secrets demo
  within demo create configmap open --from-literal text=for-all-to-see >/dev/null
  within demo create -f - >/dev/null <<<'{apiVersion: v1, kind: Secret, type: kubernetes.io/service-account-token,
    metadata: {name: legacy, annotations: {kubernetes.io/service-account.name: default}}}'
  expect_encrypted demo
  expect '[1-9]' on_volume demo for-all-to-see
  expect 0 on_volume demo confidential-
  quietly matryoshka backup demo --name before

  step "a rotation rewrites every Secret before it drops the key, and waits for one that it can't"
  local first second authority
  first=$(keys demo)
  expect '*there is no CA or key "keys" to rotate*' refusal keys@1
  expect '*"keys@1" was refused*' matryoshka status demo
  orphan_a_secret
  quietly matryoshka rotate demo --yes --wait=false
  eventually prints "*Secret forced/left can't be rewritten, because its namespace was deleted*" condition UpToDate controlplane/demo
  expect '* *' keys demo
  expect "*encrypts-with-$(keys demo | cut -d' ' -f1).yaml*" pods kubeapiserver-demo '.spec.containers[0] | tojson'
  expect '*this one comes after it*' matryoshka rotate demo --only front-proxy-ca --wait=false
  expect_failure '*the request "front-proxy-ca@*" waits for it*' matryoshka rotate demo --yes
  within demo create namespace forced >/dev/null
  quietly matryoshka rotate demo --follow
  eventually prints 'Rotated front-proxy-ca' field controlplane/demo .status.lastRotation.message
  expect_encrypted demo
  second=$(keys demo) authority=$(secret_file demo-ca tls.crt)
  [[ $first != "$second" ]] || die "the key is the same"
  expect 0 on_volume demo confidential-

  step "a backup from before restores, and brings back no old key"
  within demo delete secret s-1 >/dev/null
  quietly matryoshka restore demo --backup before --no-save --yes
  expect $COUNT readable demo
  expect_encrypted demo
  expect "$second" keys demo
  expect "$authority" secret_file demo-ca tls.crt
  expect "$authority" within demo -n kube-system get configmap extension-apiserver-authentication -o 'jsonpath={.data.client-ca-file}'
  eventually prints 200 legacy_status

  step "a clone reads with the source's key until it has rewritten all with its own"
  quietly matryoshka clone demo twin --backup before
  expect $COUNT readable twin
  expect_encrypted twin
  expect "!($first|$second)" keys twin
  matryoshka delete twin --purge --yes >/dev/null
  expect '' host get secrets -o name --field-selector metadata.name=twin-encryption
  matryoshka delete demo --purge --yes >/dev/null
  switching
}

# As people do with a namespace that is stuck.
orphan_a_secret() {
  within demo create namespace forced >/dev/null
  within demo create -f - >/dev/null <<<'{apiVersion: v1, kind: Secret, metadata: {name: left, namespace: forced, finalizers: [example.test/stuck]}}'
  within demo delete namespace forced --wait=false >/dev/null
  eventually force_namespace
}

force_namespace() {
  within demo get namespace forced -o json | jq '.spec.finalizers = []' | within demo replace --raw /api/v1/namespaces/forced/finalize -f -
  fails_with '*NotFound*' within demo get namespace forced
}

refusal() {
  host annotate controlplane/demo "matryoshka.onmetal.de/rotate=$1" >/dev/null
  eventually prints "$1" field controlplane/demo .status.lastRotation.token
  field controlplane/demo .status.lastRotation.message
}

legacy_status() {
  curl --silent --insecure --output /dev/null --write-out '%{http_code}' "https://$(field service/demo .spec.clusterIP):6443/api" \
    --oauth2-bearer "$(within demo get secret legacy -o 'go-template={{.data.token | base64decode}}')"
}

# Fails if a read ever did.
read_all_along() { while true; do prints $COUNT readable_outside || echo failed; sleep 0.5; done >"$WORK/reads" 2>&1; }

readable_outside() { outside plain get secrets -o name | wc -l; }

switching() {
  step "it is turned on for a control plane that has data, and off again, while a client reads"
  control_plane plain "version: $KUBE_VERSION, replicas: 2, encryption: {enabled: false}, $NODE_PORT"
  await_up_to_date plain
  make_secrets plain
  expect 'NotEncrypted: *' condition Encrypted controlplane/plain
  expect $COUNT stored_in_plain plain
  expect_failure "*encryption-key can't be rotated, because spec.encryption is off" matryoshka rotate plain --only encryption-key
  read_all_along &
  patch controlplane/plain 'spec: {encryption: {enabled: true}}'
  eventually prints Moving field controlplane/plain .status.rotation.stage
  kill_operator
  expect_encrypted plain
  expect 0 stored_in_plain plain

  patch controlplane/plain 'spec: {apiServer: {removeArgs: [encryption-provider-config]}}'
  eventually prints 'InvalidSpec: *the operator sets --encryption-provider-config while spec.encryption is on*' condition UpToDate controlplane/plain
  patch controlplane/plain 'spec: {apiServer: null, encryption: {enabled: false}}'
  eventually prints 'Turned encryption off' field controlplane/plain .status.lastRotation.message
  expect '' keys plain
  expect $COUNT stored_in_plain plain
  expect '' cat "$WORK/reads"
}
