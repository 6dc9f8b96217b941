# shellcheck shell=bash
# A host that ran onmetal's operator: its samples, stored under its CRDs, work once our chart takes over.

OLD_VERSION=1.22.4

prepare() {
  [[ -d ${MATRYOSHKA_UPSTREAM:-}/matryoshka/samples ]] ||
    skip "MATRYOSHKA_UPSTREAM must name a directory with onmetal's matryoshka/crds and matryoshka/samples"
  load_etcd_image "$PACKAGED_ETCD"
  load_images registry.k8s.io/kube-{apiserver,controller-manager,scheduler}:v$OLD_VERSION
}

# onmetal's CRDs leave this annotation on ours, and a later scenario on the same cluster would see it as drift.
clean_up() {
  kubectl get --ignore-not-found -f "$REPO/crds" -o name |
    xargs -r -I{} kubectl annotate {} controller-gen.kubebuilder.io/version- >/dev/null
}

COMPONENTS="kubeapiserver/apiserver-sample kubecontrollermanager/kubecontrollermanager-sample
  kubescheduler/kubescheduler-sample"

apply_samples() {
  local file
  for file in "$MATRYOSHKA_UPSTREAM"/matryoshka/samples/*.yaml; do
    sed "s/version: 1.22.1/version: $OLD_VERSION/; s/etcd:v3.5.0/etcd:v$PACKAGED_ETCD/" "$file" | host apply -f - >/dev/null
  done
}

# The samples name this Secret, and leave it to the reader.
create_certificate() {
  openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=apiserver-sample -addext subjectAltName=IP:127.0.0.1 \
    -keyout "$WORK/tls.key" -out "$WORK/tls.crt" 2>/dev/null
  host create secret tls apiserver-cert-and-key --cert "$WORK/tls.crt" --key "$WORK/tls.key" >/dev/null
}

# left_by_their_operator OBJECT JSON: stores JSON as that operator would have, for OBJECT.
left_by_their_operator() {
  local kind
  kind=$(field "$1" .kind)
  host get "$1" -o json | jq "{metadata: {name: .metadata.name, ownerReferences: [{apiVersion, kind,
      name: .metadata.name, uid: .metadata.uid, controller: true, blockOwnerDeletion: true}]}} * $2" |
    host apply --server-side --field-manager "matryoshka.onmetal.de/$kind" -f - >/dev/null
}

# shellcheck disable=SC2016 # jq expands it
THEIR_DEPLOYMENT='({"matryoshka.onmetal.de/app": ((.kind | ascii_downcase) + "-" + .metadata.name)} as $app | {
  apiVersion: "apps/v1", kind: "Deployment", metadata: {labels: $app},
  spec: {replicas: 1, selector: {matchLabels: $app}, template: {
    metadata: {labels: $app, annotations: {"checksum.secret/old": "1"}},
    spec: {containers: [{name: "old-sidecar", image: "absent:1", imagePullPolicy: "Never"}]}}}})'

deployment_uids() { host get deployments -o 'jsonpath={.items[*].metadata.uid}'; }

scenario() {
  local object uids
  step "the samples are stored under onmetal's CRDs"
  remove_chart
  remove_crds
  kubectl apply --server-side -f "$MATRYOSHKA_UPSTREAM/matryoshka/crds" >/dev/null
  kubectl create namespace "$NAMESPACE" >/dev/null
  create_certificate
  eventually apply_samples
  for object in $COMPONENTS; do left_by_their_operator "$object" "$THEIR_DEPLOYMENT"; done
  left_by_their_operator kubeconfig/kubeconfig-sample \
    '{apiVersion: "v1", kind: "Secret", metadata: {name: "my-kubeconfig"}, data: {kubeconfig: "b2xk"}}'
  uids=$(deployment_uids)

  step "our chart takes the CRDs over, and adopts the objects"
  install_chart --take-ownership --force-conflicts
  # shellcheck disable=SC2086 # a list of words
  await_ready $COMPONENTS kubeconfig/kubeconfig-sample
  expect "$uids" deployment_uids
  expect '*password: mysupersafepassword*' secret_file my-kubeconfig kubeconfig
  expect kube-apiserver field deployment/apiserver-sample '.spec.template.spec.containers[*].name'
  host get matryoshka -o json | host replace --dry-run=server -f - >/dev/null

  step "they are a working control plane"
  host create service nodeport tenant --tcp 443 --node-port 30443 >/dev/null
  host set selector service tenant matryoshka.onmetal.de/app=kubeapiserver-apiserver-sample >/dev/null
  jq -n --arg ca "$WORK/tls.crt" '{"current-context": "c", contexts: [{name: "c", context: {cluster: "c", user: "u"}}],
    clusters: [{name: "c", cluster: {"certificate-authority": $ca}}], users: [{name: "u", user: {token: "some-token"}}]}' \
    >"$WORK/kubeconfig"
  expect_working_controllers web
  expect "*v$OLD_VERSION*" tenant get --raw /version

  step "the samples apply under our CRDs too"
  host delete matryoshka --all --cascade=foreground >/dev/null
  apply_samples
  # shellcheck disable=SC2086 # a list of words
  await_ready $COMPONENTS
  expect_working_controllers again
}
