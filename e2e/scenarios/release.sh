# shellcheck shell=bash
# What the last release made keeps working: it is installed from the git history, used, and upgraded to this tree under writes.

. "$REPO/e2e/backups.sh"
. "$REPO/e2e/client.sh"
. "$REPO/e2e/workers.sh"
RELEASE=a1318cc
RELEASED=$MATRYOSHKA_CACHE/releases/$RELEASE
# The versions that the release was tested with, and that it gave by default.
VERSION=1.34.3 RELEASED_ETCD=3.5.16
export WORKER_VERSION=$VERSION

# It shares the dependencies that the tests have built. Another profile setting keeps its own artifacts apart from this tree's.
build_release() {
  [[ ! -x $TARGET/static/$RELEASE/matryoshka || ! -d $RELEASED ]] || return 0
  mkdir -p "$RELEASED"
  git -C "$REPO" archive $RELEASE | tar -x -C "$RELEASED" || die "the clone lacks commit $RELEASE; run: git fetch --unshallow"
  cargo rustc --locked --manifest-path "$RELEASED/Cargo.toml" --target-dir "$TARGET" --bin matryoshka \
    --config profile.dev.package.matryoshka.incremental=false -- -C target-feature=+crt-static
  install -D "$TARGET/debug/matryoshka" "$TARGET/static/$RELEASE/matryoshka"
}

prepare() {
  prepare_workers
  "$REPO/scripts/tools.sh" python "kubernetes-$VERSION"
  build_release
  load_control_plane_images $VERSION
  load_etcd_image $RELEASED_ETCD
  load_etcd_image "$(etcd_patch 3.5)"
  load_etcd_image "$ETCD_VERSION"
  # The jobs of a tenant on a shared etcd run in the default etcd's image.
  load_etcd_image "$(PROGRAMS=built etcd_for $VERSION)"
  load_images "docker.io/library/matryoshka:$RELEASE"
}

clean_up() {
  in_sandbox worker_down
  remove_gateway
  kubectl delete --ignore-not-found controlplaneclass/released >/dev/null 2>&1 || true
}

tenant() { within main "$@"; }

released() { "$TARGET/static/$RELEASE/matryoshka" --namespace "$NAMESPACE" "$@"; }

pods_of_held() { host get pods -o json | jq -r '[.items[].metadata | select(.name | startswith("held-")) | .uid] | sort | join(" ")'; }

secret_of() { within "$1" get secret sealed -o 'go-template={{.data.word | base64decode}}'; }

scenario() {
  install_release
  create_tenants
  upgrade
  restore
}

install_release() {
  step "the release is installed"
  remove_chart
  remove_crds
  CHART=$RELEASED/charts/matryoshka IMAGE_TAG=$RELEASE install_chart_with_gateway
  restricted_namespace "$NAMESPACE"
  resolve_to_node held.test "sleeper.$NAMESPACE.$DOMAIN"
  kubectl apply -f - >/dev/null <<<"{apiVersion: matryoshka.onmetal.de/v1alpha1, kind: ControlPlaneClass, metadata: {name: released},
    spec: {default: true, namespaces: [$NAMESPACE], locked: [network], defaults: {network: {dnsDomain: class.test}, backup: {keep: 3}}}}"
  host apply -f - >/dev/null <<<"{apiVersion: matryoshka.onmetal.de/v1alpha1, kind: Etcd, metadata: {name: pool},
    spec: {replicas: 3, sharedWith: [$NAMESPACE]}}"
}

create_tenants() {
  local name
  control_plane sleeper "version: $VERSION, expose: {type: SharedGateway}"
  control_plane main "version: $VERSION, etcd: {managed: {replicas: 3}}, $NODE_PORT, addons: {$KUBE_PROXY, coreDNS: {replicas: 1}}"
  control_plane guest "version: $VERSION, etcd: {shared: {name: pool}}, expose: {type: NodePort, host: $NODE_IP}"
  control_plane held "version: $VERSION, expose: {type: NodePort, host: held.test}"
  host annotate controlplane held matryoshka.onmetal.de/hold=true >/dev/null
  for name in sleeper main guest held; do
    await_up_to_date $name
    within $name create secret generic sealed --from-literal "word=of-$name" >/dev/null
    note $name saved
    expect 'Encrypted: *' condition Encrypted "controlplane/$name"
  done
  quietly released sleep sleeper
  start_worker "docker.io/library/matryoshka:$RELEASE" "$CURL_IMAGE"
  join_worker main
  await_system_pods
  tenant run steady --image "$CURL_IMAGE" --command -- sleep 10000 >/dev/null
  eventually tenant exec steady -- true
  for name in main guest; do quietly released backup $name --name "$name-by-release"; done
  step "it has four tenants, a worker and two backups"
}

upgrade() {
  local name held keys endpoint=(within held get endpointslice kubernetes -o 'jsonpath={..addresses[0]}') address
  held=$(pods_of_held) keys=$(root_keys main) address=$("${endpoint[@]}")
  for name in main guest held; do start_client $name 4; done
  step "helm upgrades it to this tree"
  install_chart_with_gateway
  for name in main guest; do
    eventually prints "*:$IMAGE_TAG" field "deployment/$name" '.spec.template.spec.containers[1].image'
    eventually prints 'PlatformCurrent: *' condition PlatformCurrent "controlplane/$name"
    await_up_to_date $name
  done
  for name in main-etcd pool; do
    eventually prints "v$(etcd_patch 3.5)" field "etcd/$name" .status.version
    eventually prints 'Ready: 3 of 3 *' readiness "etcd/$name"
  done
  expect 'guest-* pool-? pool-? pool-?' host get pods -l 'matryoshka.onmetal.de/app in (kubeapiserver-guest,etcd-pool)' \
    --sort-by .metadata.creationTimestamp -o 'jsonpath={.items[*].metadata.name}'
  await_system_pods
  for name in main guest held; do stop_client $name; done

  step "the held tenant has the pods that it had, and the others have their keys, data and worker"
  expect 'Held: *' condition PlatformCurrent controlplane/held
  await_up_to_date held
  expect "$held" pods_of_held
  expect "$address" "${endpoint[@]}"
  expect "$keys" root_keys main
  expect "*:$IMAGE_TAG" tenant -n kube-system get daemonset matryoshka-agent -o 'jsonpath={..containers[0].image}'
  expect 0 tenant get pod steady -o 'jsonpath={.status.containerStatuses[0].restartCount}'
  eventually tenant exec steady -- true
  expect '*kubernetes class.test*' tenant -n kube-system get configmap coredns -o 'jsonpath={.data.Corefile}'
  expect 'Asleep: *' readiness controlplane/sleeper
  eventually outside sleeper get configmap saved
  await_ready controlplane/sleeper
  for name in main guest held sleeper; do expect "of-$name" secret_of $name; done

  step "every tenant is backed up without anybody asking"
  for name in main guest held sleeper; do
    eventually prints "*platform://$NAMESPACE/$name/*" host get backups -o 'jsonpath={.items[?(@.status.takenAt)].status.location}'
  done

  step "without its hold, it takes the update too"
  host annotate controlplane held matryoshka.onmetal.de/hold- >/dev/null
  eventually prints 192.0.0.64 "${endpoint[@]}"
  for name in held sleeper; do
    eventually prints 'PlatformCurrent: *' condition PlatformCurrent "controlplane/$name"
    await_up_to_date $name
    expect "of-$name" secret_of $name
    matryoshka delete $name --purge --yes >/dev/null
  done
}

restore() {
  local name
  step "the release's backups restore in place"
  for name in main guest; do
    note $name later
    quietly matryoshka restore $name --backup "$name-by-release" --yes --no-save
    expect saved notes $name
    expect "of-$name" secret_of $name
  done
  eventually tenant exec steady -- true

  step "and into a new control plane with the newest etcd"
  control_plane copy "version: $VERSION, etcd: {managed: {version: $ETCD_VERSION}}, restoreFrom: {backup: main-by-release, clone: true}"
  await_up_to_date copy
  expect "v$ETCD_VERSION" field etcd/copy-etcd .status.version
  expect of-main secret_of copy
}
