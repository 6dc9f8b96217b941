# shellcheck shell=bash
# What people install, from outside the checkout: the crate, the git repository, the packaged chart and the image.

. "$REPO/e2e/image.sh"
. "$REPO/e2e/workers.sh"
INSTALLED=$MATRYOSHKA_CACHE/installed
# The tag that the chart asks for by default.
CHART_TAG=$(sed -n 's/^appVersion: //p' "$REPO/charts/matryoshka/Chart.yaml")

prepare() {
  "$REPO/scripts/tools.sh" rust helm3
  rm -rf "$INSTALLED"
  mkdir -p "$INSTALLED"
  cd "$INSTALLED" || exit
  helm package "$REPO/charts/matryoshka" >/dev/null
  cargo package --quiet --locked --allow-dirty --no-verify --manifest-path "$REPO/Cargo.toml" --target-dir .
  tar -xzf package/*.crate
  # With the dependencies that the tests have built.
  local options=(--quiet --locked --debug --target-dir "$TARGET")
  cargo install "${options[@]}" --root from-crate --path matryoshka-*/
  cargo install "${options[@]}" --root from-git --git "file://$REPO" matryoshka
  # With kind, every scenario runs the Dockerfile's image.
  [[ $E2E_PROVIDER == namespace ]] || return 0
  prepare_workers
  build_dockerfile "docker.io/library/matryoshka:$CHART_TAG"
  load_images "docker.io/library/matryoshka:$CHART_TAG"
  load_control_plane_images "$KUBE_VERSION"
}

clean_up() { [[ $E2E_PROVIDER != namespace ]] || in_sandbox worker_down; }

tenant() { within demo "$@"; }

reconciles() {
  host apply -f - >/dev/null <<END
{apiVersion: matryoshka.onmetal.de/v1alpha1, kind: KubeCertificate, metadata: {name: $1}, spec: {secretName: $1}}
END
  await_ready "kubecertificate/$1"
  expect "*CN*=*$1" subject "$1"
}

subject() { secret_file "$1" tls.crt | openssl x509 -noout -subject; }

binary() (
  step "the binary $1 waits for its CRDs, installs them and reconciles"
  remove_crds
  "$INSTALLED/$1/bin/matryoshka" operator --metrics-bind-address 0 --health-probe-bind-address 0 2>"$WORK/log" &
  trap 'kill $!' EXIT
  eventually prints '*not installed*' cat "$WORK/log"
  "$INSTALLED/$1/bin/matryoshka" crds | kubectl apply -f - >/dev/null
  eventually host get kubecertificates
  reconciles "$1"
)

description() { kubectl get crd kubecertificates.matryoshka.onmetal.de -o 'jsonpath={..openAPIV3Schema.description}'; }

# chart NAME HELM_ARGUMENT...: the arguments are those that take over CRDs.
chart() {
  local packaged=("$INSTALLED"/matryoshka-*.tgz)
  step "$1: the chart takes the CRDs over, updates them, and leaves them"
  tar -C "$WORK" -xzf "${packaged[0]}"
  sed 's/Keeps one key pair/An earlier release/' "$CHART/generated/kubecertificates.json" \
    >"$WORK/matryoshka/generated/kubecertificates.json"
  remove_crds
  kubectl apply -f "$REPO/crds" >/dev/null
  CHART=$WORK/matryoshka install_chart "${@:2}"
  expect 'An earlier release*' description
  CHART=${packaged[0]} install_chart --set replicas=2
  expect 'Keeps one key pair*' description
  reconciles "$1"
  remove_chart
  expect True field "kubecertificate/$1" '.status.conditions[0].status'
}

scenario() {
  cd "$WORK" || exit
  remove_chart
  restricted_namespace "$NAMESPACE"
  binary from-crate
  binary from-git
  chart helm4 --take-ownership --force-conflicts
  PATH=$TOOLS/helm3/bin:$PATH chart helm3 --take-ownership
  remove_crds
  needs_sandbox "the binaries and the chart passed, but the worker is a machine in the namespace cluster"
  from_image_to_pod
}

from_image_to_pod() {
  step "the chart runs the Dockerfile's image, with no value set"
  helm install matryoshka "$INSTALLED"/matryoshka-*.tgz --namespace matryoshka-system --wait --timeout "${PATIENCE}s" >/dev/null
  expect "matryoshka:$CHART_TAG" platform get pods -l "$OPERATOR" -o 'jsonpath={.items[*].spec.containers[*].image}'
  control_plane demo "version: $KUBE_VERSION, expose: {type: LoadBalancer}, addons: {$KUBE_PROXY}"
  await_up_to_date demo
  expect "*Server Version: v$KUBE_VERSION" tenant version

  step "a worker joins, and a pod answers through a Service"
  IMAGE_TAG=$CHART_TAG start_worker "$CURL_IMAGE"
  join_worker demo
  await_system_pods
  tenant create deployment web --image "$CURL_IMAGE" -- sh -c 'echo served >/tmp/index.html; exec httpd -f -p 8080 -h /tmp' >/dev/null
  tenant expose deployment web --port 80 --target-port 8080 >/dev/null
  tenant run client --image "$CURL_IMAGE" --command -- sleep 10000 >/dev/null
  eventually prints served tenant exec client -- curl --silent --fail --max-time 3 http://web

  step "the image's own backup job works"
  quietly matryoshka backup demo
  host delete backups --all >/dev/null
}
