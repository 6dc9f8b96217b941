# shellcheck shell=bash
# The platform's backup store, on a volume and then on a bucket.

. "$REPO/e2e/backups.sh"

prepare() { prepare_backups; }

clean_up() {
  kubectl delete namespace "$NAMESPACE-next" --ignore-not-found >/dev/null
  platform delete secret s3 --ignore-not-found >/dev/null
}

path_of() { field "backup/$1" .status.location | cut -d/ -f3-; }

platform_key() { platform get secret matryoshka-backups-key -o 'go-template={{.data.key | base64decode}}'; }

scenario() {
  install_chart --set backupStore.keepDeleted=40s
  restricted_namespace "$NAMESPACE"
  FILES=$(NAMESPACE=matryoshka-system volume_of matryoshka-backups)/backups
  control_plane demo "version: $KUBE_VERSION, $NODE_PORT"
  await_up_to_date demo
  note demo saved
  quietly matryoshka backup demo --name first

  keys
  outage
  neighbour
  lost_files
  external_etcd
  expiry
  bucket
}

# open_backup NAME: prints the names of its root keys, with age and the platform's key alone.
open_backup() {
  age -d -i <(platform_key) "$FILES/$(path_of "$1")/key.age" >"$WORK/own.key" &&
    age -d -i "$WORK/own.key" "$FILES/$(path_of "$1")/cluster.json.age" | jq -r '.roots | keys | join(" ")'
}

keys() {
  step "each backup has a key of its own, which the platform's key opens"
  quietly matryoshka backup demo --name second
  expect 'ca encryption etcd proxy sa' open_backup first
  expect_failure '*no identity matched*' age -d -i "$WORK/own.key" "$FILES/$(path_of second)/cluster.json.age"

  step "the platform's key, the store's certificate and a Backup's Secret are deleted, and nothing is lost"
  local token
  token=$(secret_file first-contents token)
  platform annotate secret matryoshka-backups-key matryoshka.onmetal.de/protected=false >/dev/null
  platform delete secret matryoshka-backups-key >/dev/null
  eventually prints 'ca *' open_backup first
  platform delete secret matryoshka-backups-tls >/dev/null
  eventually fails_with '*' prints "$token" secret_file first-contents token
  host delete secret first-contents >/dev/null
  eventually host get secret first-contents
  note demo unsaved
  quietly matryoshka restore demo --backup first --yes --no-save
  expect saved notes demo
}

# scale_store COUNT
scale_store() {
  platform scale deployment/matryoshka-backups --replicas "$1" >/dev/null
  (($1)) || eventually prints '' platform get pods -l app.kubernetes.io/name=matryoshka-backups -o name
}

outage() {
  step "while the store is down, a restore doesn't choose an older backup"
  quietly matryoshka backup demo --name newest
  scale_store 0
  host delete secret newest-contents >/dev/null
  eventually prints 'BackupStoreUnavailable: *' readiness backup/newest
  expect_failure "*couldn't reach the backup store*" matryoshka restore demo --timeout 1s </dev/null

  step "a restore waits for a store that is down, both while it checks the backup and while it loads it"
  note demo unsaved
  # The finalizer keeps the member's pod, and so holds the restore back until the store is down again.
  patch pod/demo-etcd-0 'metadata: {finalizers: [matryoshka.onmetal.de/test]}'
  host create -f - >/dev/null <<<"{apiVersion: matryoshka.onmetal.de/v1alpha1, kind: ControlPlaneOperation,
    metadata: {name: patient}, spec: {controlPlane: demo, type: Restore, backup: first, noSave: true}}"
  eventually prints "Checking *couldn't reach the backup store*" field hcpo/patient '.status.stage} {.status.message'
  host delete secret first-contents >/dev/null
  eventually prints 'BackupStoreUnavailable: *' readiness backup/first
  scale_store 1
  eventually prints Loading field hcpo/patient .status.stage
  scale_store 0
  patch pod/demo-etcd-0 'metadata: {finalizers: null}'
  eventually prints "Loading *couldn't reach the backup store*" field hcpo/patient '.status.stage} {.status.message'
  scale_store 1
  await_ready hcpo/patient
  expect saved notes demo
}

neighbour() {
  step "a neighbour can neither read nor erase it, by a spec or by a forged annotation"
  local path annotation own=$NAMESPACE
  path=$(path_of first) annotation=$(field backup/first '.metadata.annotations.matryoshka\.onmetal\.de/backup')
  local NAMESPACE=$own-next
  restricted_namespace "$NAMESPACE"
  jq -n --arg path "$path" --arg annotation "$annotation" '{kind: "List", apiVersion: "v1", items: ([
    {metadata: {name: "asked"}, spec: {existing: {store: {platform: {}}, $path}}},
    {metadata: {name: "first", annotations: {"matryoshka.onmetal.de/backup": $annotation}}, spec: {deletionPolicy: "Delete"}}]
    | map(. * {apiVersion: "matryoshka.onmetal.de/v1alpha1", kind: "Backup", spec: {controlPlane: "demo"}}))}' | host create -f - >/dev/null
  eventually prints 'AccessDenied: *' readiness backup/asked
  eventually prints 'AccessDenied: *' readiness backup/first
  expect '' host get secrets -o name
  host delete backups --all >/dev/null
  test -s "$FILES/$path/index.json"
}

lost_files() {
  step "files that vanish are noticed, and a scheduled backup is taken again"
  local scheduled=(host get backups -l matryoshka.onmetal.de/cause=schedule -o) name
  eventually prints 'True' "${scheduled[@]}" 'jsonpath={..conditions[?(@.type=="Ready")].status}'
  name=$("${scheduled[@]}" 'jsonpath={.items[0].metadata.name}')
  rm "$FILES/$(path_of "$name")/snapshot.zst.age"
  eventually prints 'DataLost: *' readiness "backup/$name"
  eventually prints '*True*' "${scheduled[@]}" 'jsonpath={..conditions[?(@.type=="Ready")].status}'

  step "deletionPolicy Delete erases a backup at once"
  local path
  path=$(path_of second)
  patch backup/second 'spec: {deletionPolicy: Delete}'
  eventually prints '*backup-files*' field backup/second .metadata.finalizers
  host delete backup second >/dev/null
  test ! -e "$FILES/$path"
}

external_etcd() {
  step "a control plane on an external etcd is backed up, and gets its keys back after a purge"
  host apply -f - >/dev/null <<<"{apiVersion: matryoshka.onmetal.de/v1alpha1, kind: Etcd, metadata: {name: theirs}, spec: {version: $ETCD_VERSION}}"
  # Its jobs run in the default etcd's image, which the host may lack.
  local images
  images="'$(matryoshka images --version "$KUBE_VERSION" | grep coreos/etcd)': 'quay.io/coreos/etcd:v$ETCD_VERSION'"
  control_plane guest "version: $KUBE_VERSION, images: {$images}, etcd: {external: {servers: ['https://theirs:2379'],
    certificateAuthoritySecret: {name: theirs-client}, keySecret: {name: theirs-client}}}"
  await_up_to_date guest
  within guest create secret generic sealed --from-literal word=kept >/dev/null
  quietly matryoshka backup guest --name of-guest
  note guest later
  matryoshka delete guest --purge --yes >/dev/null
  expect_failure '*with your rights. It sets spec.images*' matryoshka undelete guest </dev/null
  expect '*The data in the external etcd is unchanged*' matryoshka undelete guest --yes
  expect kept within guest get secret sealed -o 'go-template={{.data.word | base64decode}}'
  expect later notes guest
  matryoshka delete guest --purge --yes >/dev/null

  step "its data restores into an etcd of ours"
  quietly matryoshka clone guest copy --backup of-guest
  expect kept within copy get secret sealed -o 'go-template={{.data.word | base64decode}}'
  matryoshka delete copy --purge --yes >/dev/null
  host delete etcd/theirs backup/of-guest >/dev/null
}

expiry() {
  step "the backups of a deleted control plane expire, and those of a living one stay"
  eventually test ! -e "$FILES/$NAMESPACE/guest"
  test -s "$FILES/$(path_of first)/index.json"
}

bucket() {
  step "on a bucket, no tenant gets the credentials"
  start_s3
  platform create secret generic s3 --from-literal AWS_ACCESS_KEY_ID=tester --from-literal AWS_SECRET_ACCESS_KEY=secret-of-tester >/dev/null
  local values=(--set "backupStore.s3.bucket=backups,backupStore.s3.prefix=platform,backupStore.s3.endpoint=$S3_URL"
    --set backupStore.s3.credentialsSecret.name=s3)
  install_chart "${values[@]}" --set backupStore.quota=24Mi
  eventually prints 'DataLost: *' readiness backup/first
  eventually prints 'BackedUp: *' condition BackedUp controlplane/demo
  fill demo 40 900000
  quietly matryoshka backup demo --name large
  s3 "backups/platform/$(path_of large)/index.json" >/dev/null
  expect '' matching "$(printf secret-of-tester | base64)" <(host get secrets -o json)

  step "a namespace's quota is named"
  expect_failure '*would exceed its quota of 24 MiB*' matryoshka backup demo --name over
  install_chart "${values[@]}" --set backupStore.quota=1Mi
  backup far-over demo
  eventually prints 'QuotaExceeded: *its quota of 1 MiB*' readiness backup/far-over
  install_chart "${values[@]}" --set backupStore.quota=24Mi

  step "a namesake that GitOps has created isn't taken for the lost cluster"
  local wanted
  wanted=$(path_of large)
  kubectl delete namespace "$NAMESPACE" >/dev/null
  restricted_namespace "$NAMESPACE"
  control_plane demo "version: $KUBE_VERSION, backup: {schedule: '@daily'}"
  eventually prints 'BackedUp: *' condition BackedUp controlplane/demo
  expect_failure '*demo exists*--purge' matryoshka undelete demo
  matryoshka delete demo --purge --yes >/dev/null
  expect_failure "*2 clusters*$wanted*" matryoshka undelete demo --yes
  quietly matryoshka undelete demo --path "$wanted" --yes
  expect saved notes demo
  stop_s3
}
