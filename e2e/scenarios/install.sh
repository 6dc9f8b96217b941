# shellcheck shell=bash
# What people install, from outside the checkout: the crate, the git repository and the packaged chart.

INSTALLED=$MATRYOSHKA_CACHE/installed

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
}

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
}
