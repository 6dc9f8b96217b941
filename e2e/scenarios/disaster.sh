# shellcheck shell=bash
# The whole host cluster is destroyed, and a tenant comes back on a new one from the bucket and the key alone.

. "$REPO/e2e/backups.sh"

prepare() {
  prepare_backups
  "$REPO/scripts/tools.sh" "etcd-$ETCD_VERSION"
  in_cluster "$REPO/e2e/run.sh" --inside disaster '' before
  echo "Destroying the host cluster, and starting a new one"
  cluster_up 1
  use_node_network
  load_operator_image
  load_control_plane_images "$KUBE_VERSION"
}

old_admin() { kubectl --kubeconfig "$S3_HOME/kubeconfig" --cache-dir "$WORK/cache" "$@"; }

# All that isn't renewed by itself, whole: UIDs, versions and managed fields too.
everything() {
  old_admin get configmaps,secrets,serviceaccounts,namespaces,deployments,replicasets,services,clusterroles,clusterrolebindings \
    -A --show-managed-fields -o json | jq -S '.items[]'
}

before() {
  install_chart
  restricted_namespace "$NAMESPACE"
  start_s3
  give_secrets
  step "a tenant with 5,000 objects is backed up to S3"
  control_plane demo "version: $KUBE_VERSION, $NODE_PORT, network: {serviceCIDRs: [10.99.0.0/16]}, backup: {$S3_STORE}"
  await_up_to_date demo
  secret_file demo-kubeconfig value >"$S3_HOME/kubeconfig"
  fill demo 5000 1000
  old_admin create token default --duration 24h >"$S3_HOME/token"
  quietly matryoshka backup demo --name first
  note demo newest
  everything >"$S3_HOME/objects"
  quietly matryoshka backup demo --name second
  expect "NAME*first*Good*second*Good*s3://backups/all/of/them/disaster/demo/*" matryoshka backups

  step "age and zstd read it too"
  local place
  place=$(field backup/second .status.location)
  s3 "${place#s3://}/snapshot.zst.age" | age -d -i "$S3_HOME/key" | zstd -d >"$WORK/snapshot.db"
  quietly "$ETCD_PROGRAMS/etcdutl" snapshot restore "$WORK/snapshot.db" --data-dir "$WORK/data"
  expect 'ca encryption etcd proxy sa' jq -r '.roots | keys | join(" ")' <(s3 "${place#s3://}/cluster.json.age" | age -d -i "$S3_HOME/key")
  expect '1 etcd-snapshot' jq -r '"\(.format) \(.payload)"' <(s3 "${place#s3://}/index.json")
  stop_s3
}

scenario() {
  install_chart
  restricted_namespace "$NAMESPACE"
  start_s3
  give_secrets
  eventually prints '*index.json*index.json*' s3 'backups?list-type=2&prefix=all%2Fof%2Fthem%2Fdisaster%2Fdemo%2F'
  step "one command brings it back"
  quietly matryoshka restore demo --bucket backups --endpoint "$S3_URL" --prefix all/of/them --credentials-secret s3 --key-secret age
  await_up_to_date demo
  step "the old kubeconfig and token work, and every object is identical"
  diff "$S3_HOME/objects" <(everything)
  expect 5000 jq -s 'map(select(.metadata.labels.filler)) | length' "$S3_HOME/objects"
  secret_file demo-ca tls.crt >"$WORK/ca.crt"
  expect '*system:serviceaccount:default:default*' kubectl auth whoami --token "$(cat "$S3_HOME/token")" \
    --kubeconfig /dev/null --server "https://$NODE_IP:30443" --certificate-authority "$WORK/ca.crt"

  step "so does a manifest in another namespace, and deleting that leaves the bucket alone"
  local stored
  quietly matryoshka backup demo --name third
  stored=$(s3 'backups?list-type=2' | grep -o index.json | wc -l)
  (
    NAMESPACE=disaster-elsewhere
    restricted_namespace $NAMESPACE
    give_secrets
    control_plane other "version: $KUBE_VERSION, restoreFrom: {existing: {$S3_STORE, path: disaster/demo}}, backup: {$S3_STORE, schedule: '@daily'}"
    await_up_to_date other
    expect newest notes other
    expect 10.99.0.1 within other get service kubernetes -o 'jsonpath={.spec.clusterIP}'
    eventually prints 'BackedUp: *"other-20*' condition BackedUp controlplane/other
    kubectl delete namespace $NAMESPACE >/dev/null
  )
  expect $((stored + 1)) wc -l < <(s3 'backups?list-type=2' | grep -o index.json)

  step "a deleted Backup leaves its files in the bucket, unless its policy is Delete"
  quietly matryoshka backup demo --name fourth
  host delete backup fourth >/dev/null
  expect $((stored + 2)) wc -l < <(s3 'backups?list-type=2' | grep -o index.json)
  patch backup/third 'spec: {deletionPolicy: Delete}'
  host delete backup third >/dev/null
  expect $((stored + 1)) wc -l < <(s3 'backups?list-type=2' | grep -o index.json)
}
