# shellcheck shell=bash
# A restore in place under a real worker, a clone, and the way back from an upgrade.

. "$REPO/e2e/hosts.sh"
. "$REPO/e2e/backups.sh"

prepare() {
  prepare_hosts
  prepare_backups
  load_control_plane_images "$OLD_VERSION"
}

clean_up() {
  abandon_machines
  in_sandbox host_down 11
}

tenant() { within demo "$@"; }

# run NAME: a pod whose process the worker shows by that name.
run() { tenant create deployment "$1" --image "$CURL_IMAGE" -- sh -c "trap exit TERM; sleep 10000 & wait # work-$1" >/dev/null; }

running() { on 11 ps -eo args | sed -n 's/.*# work-\([a-z]*\)$/\1/p' | sort | xargs; }

kubelet_process() { on 11 pgrep -x kubelet; }

revision_now() { tenant get --raw '/api/v1/configmaps?limit=1' | jq -r .metadata.resourceVersion; }

scenario() {
  install_chart
  restricted_namespace "$NAMESPACE"
  offer_downloads "docker.io/library/matryoshka:$IMAGE_TAG"
  control_plane demo "version: $OLD_VERSION, $NODE_PORT,
    addons: {coreDNS: {enabled: false}, $KUBE_PROXY}"
  in_sandbox equipped_host_up 11 "$OLD_VERSION"
  authorize_key 11 /root
  devops Machine worker "clusterName: demo, machine: {ip: 10.250.0.11, credentialsSecret: {name: key}},
    feature: {files: [$NETWORK_FILE]}, upgrade: {mode: Manual}, $HOST_SETTINGS"
  eventually prints Running standing machine/worker
  in_place
  cloning
  upgrading
}

in_place() {
  step "a worker's pods converge on the restored state, and its kubelet doesn't restart"
  local kubelet seen
  run kept
  run deleted
  eventually prints 'deleted kept' running
  quietly matryoshka backup demo --name saved
  tenant delete deployment deleted >/dev/null
  run later
  eventually prints 'kept later' running
  kubelet=$(kubelet_process) seen=$(revision_now)
  expect '*Restored Backup "saved". demo is ready.' matryoshka restore demo --yes
  eventually prints 'deleted kept' running
  expect "$kubelet" kubelet_process
  eventually tenant exec deployment/kept -- true
  (($(revision_now) > seen)) || die "the revision fell"
  expect '*"code":410*' tenant get --raw "/api/v1/configmaps?watch=1&resourceVersion=$seen"

  step "the state before that was saved, and a restore of it undoes the first"
  seen=$(revision_now)
  quietly matryoshka restore demo --yes --no-save --backup "$(host get backups -l matryoshka.onmetal.de/cause=restore -o 'jsonpath={.items[0].metadata.name}')"
  eventually prints 'kept later' running
  (($(revision_now) > seen)) || die "the revision fell"
}

# status_with CONTROL_PLANE CURL_ARGUMENT...: whom it takes the caller for, or that it doesn't.
status_with() {
  curl --silent --insecure --output /dev/null --write-out '%{http_code}' --json '{}' "${@:2}" \
    "https://$(field "service/$1" .spec.clusterIP):6443/apis/authentication.k8s.io/v1/selfsubjectreviews"
}

legacy_token() { within "$1" get secret legacy -o 'go-template={{.data.token | base64decode}}'; }

cloning() {
  step "a clone has the data, and neither's credentials open the other"
  tenant create -f - >/dev/null <<<'{apiVersion: v1, kind: Secret, type: kubernetes.io/service-account-token,
    metadata: {name: legacy, annotations: {kubernetes.io/service-account.name: default}}}'
  eventually legacy_token demo
  local joining name other token
  joining=$(matryoshka join-command demo 2>/dev/null | grep -oE '[a-z0-9]{6}\.[a-z0-9]{16}')
  note demo cloned
  within demo create -f - >/dev/null <<<'{apiVersion: v1, kind: PersistentVolume, metadata: {name: disk},
    spec: {capacity: {storage: 1Gi}, accessModes: [ReadWriteOnce], csi: {driver: disks.test, volumeHandle: disk}}}'
  quietly matryoshka clone demo twin
  expect cloned notes twin
  expect '' within twin get nodes,persistentvolumes -o name
  expect '201 401' echo "$(status_with demo --oauth2-bearer "$joining") $(status_with twin --oauth2-bearer "$joining")"
  eventually legacy_token twin
  for name in demo:twin twin:demo; do
    other=${name#*:} name=${name%:*}
    secret_file "$name-admin" tls.crt >"$WORK/crt"
    secret_file "$name-admin" tls.key >"$WORK/key"
    expect '201 401' echo "$(status_with "$name" --cert "$WORK/crt" --key "$WORK/key") $(status_with "$other" --cert "$WORK/crt" --key "$WORK/key")"
    for token in "$(within "$name" create token default)" "$(legacy_token "$name")"; do
      expect '201 401' echo "$(status_with "$name" --oauth2-bearer "$token") $(status_with "$other" --oauth2-bearer "$token")"
    done
  done
  expect "$(secret_file twin-ca tls.crt)" within twin -n kube-system get configmap extension-apiserver-authentication \
    -o 'jsonpath={.data.client-ca-file}'
  expect_failure '*is of another control plane*' matryoshka restore twin --backup saved --yes
  matryoshka delete twin --purge --yes >/dev/null
}

upgrading() {
  step "an upgrade waits for a backup, which is also the way back"
  patch controlplane/demo "spec: {version: $KUBE_VERSION}"
  await_up_to_date demo
  note demo upgraded
  local saved=(host get backups -l matryoshka.onmetal.de/cause=upgrade -o)
  expect "v$OLD_VERSION" "${saved[@]}" 'jsonpath={.items[*].status.kubernetesVersion}'
  patch controlplane/demo "spec: {version: $OLD_VERSION}"
  eventually prints 'VersionRefused: *' condition UpToDate controlplane/demo
  quietly matryoshka restore demo --yes --no-save --backup "$("${saved[@]}" 'jsonpath={.items[0].metadata.name}')"
  await_up_to_date demo
  expect "v$OLD_VERSION" field controlplane/demo .status.version
  expect cloned notes demo
}
