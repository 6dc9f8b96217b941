# shellcheck shell=bash
# Two operators, each with its own Lease, split the tenants by a label.

LABEL=matryoshka.onmetal.de/shard

prepare() { load_control_plane_images "$KUBE_VERSION"; }

# share SELECTOR: its ready tenants, and how many resources it drives.
share() {
  operator_metrics "$1" | awk -F '"' '/^matryoshka_control_plane_ready.* 1$/ {printf "%s ", $4}
    /^matryoshka_resources/ && !/ControlPlaneClass/ {split($0, words, " "); sum += words[2]} END {print sum + 0}'
}

instances() { host get pods,replicasets,controllerrevisions -o 'jsonpath={.items[*].metadata.uid}'; }

scenario() {
  install_chart --set 'shards={b}'
  restricted_namespace "$NAMESPACE"
  step "each shard drives one tenant and its parts"
  control_plane one "version: $KUBE_VERSION"
  host apply -f - >/dev/null <<<"{apiVersion: matryoshka.onmetal.de/v1alpha1, kind: ControlPlane,
    metadata: {name: two, labels: {$LABEL: b}}, spec: {version: $KUBE_VERSION}}"
  await_up_to_date one
  await_up_to_date two
  expect 'one 8' share "!$LABEL"
  expect 'two 8' share "$LABEL=b"
  expect 'pod/matryoshka-system/matryoshka-* pod/matryoshka-system/matryoshka-shard-b-*' platform get leases -o 'jsonpath={.items[*].spec.holderIdentity}'

  step "a label moves a tenant, and nothing rolls"
  local before
  before=$(instances)
  host label controlplane one $LABEL=b >/dev/null
  eventually prints 'one two 16' share "$LABEL=b"
  expect 0 share "!$LABEL"
  step "one whose shard doesn't exist is the first operator's"
  host label controlplane two --overwrite $LABEL=unknown >/dev/null
  eventually prints 'two 8' share "!$LABEL"
  await_up_to_date one
  await_up_to_date two
  expect "$before" instances
}
