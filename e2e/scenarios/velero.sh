# shellcheck shell=bash
# A tenant's objects and volumes are put back as Velero does it: with new UIDs, no owners and no status, and here the roots last.

. "$REPO/e2e/backups.sh"
ROOTS='^demo-(ca|proxy|sa|etcd|encryption|backup-key)$'

prepare() { prepare_backups; }

# put_back JQ_CONDITION: an object that is there already is skipped.
put_back() {
  jq --arg roots "$ROOTS" ".items |= map(select($1))" "$WORK/objects.json" >"$WORK/put-back.json" || return
  { host create -f "$WORK/put-back.json" || true; } 2>&1 | matching -v 'created$\|already exists'
}

scenario() {
  install_chart
  restricted_namespace "$NAMESPACE"
  control_plane demo "version: $KUBE_VERSION, expose: {type: NodePort, host: $NODE_IP}, deletionPolicy: Delete, $MANUAL_ON_VOLUME"
  await_up_to_date demo
  quietly matryoshka backup demo --name saved
  quietly matryoshka restore demo --yes --no-save
  note demo after-restore
  local keys location claim port
  port=$(field service/demo '.spec.ports[0].nodePort') keys=$(root_keys demo) location=$(field backup/saved .status.location)
  outside demo get namespaces >/dev/null

  step "its objects and volumes are copied, and its namespace is deleted"
  host get matryoshka,secrets,configmaps,pvc,services,deployments,replicasets,statefulsets,pods \
    -l velero.io/exclude-from-backup!=true -o json | jq '.items[] |= (del(.status)
    | .metadata |= {name, labels, annotations: (.annotations // {} | with_entries(select(.key | startswith("pv.") | not)))}
    | if .kind == "Service" and .spec.clusterIP != "None" then del(.spec.clusterIP, .spec.clusterIPs, .spec.ports[].nodePort) end
    | if .kind == "PersistentVolumeClaim" then del(.spec.volumeName, .metadata.annotations["volume.kubernetes.io/selected-node"]) end | if .kind == "Pod" then del(.spec.nodeName) end)' >"$WORK/objects.json"
  for claim in data-demo-etcd-0 demo-backups; do cp -a "$(volume_of $claim)" "$WORK/$claim"; done
  kubectl delete namespace "$NAMESPACE" >/dev/null
  restricted_namespace "$NAMESPACE"

  step "the Service comes with another node port, and then the ControlPlane, which makes nothing"
  expect '' put_back '.kind == "Service"'
  expect '' put_back '.kind == "ControlPlane"'
  eventually prints 'Restoring: this ControlPlane has had data*' readiness controlplane/demo
  expect '' host get secrets,pvc,etcds -o name

  step "all else but the roots comes, and none is made anew"
  expect '' put_back '.kind == "PersistentVolumeClaim"'
  for claim in data-demo-etcd-0 demo-backups; do
    # A claim gets its volume only once a pod uses it, for which Velero makes one too.
    restricted_pod binder "$CURL_IMAGE" "{\"persistentVolumeClaim\": {\"claimName\": \"$claim\"}}" true
    eventually prints Succeeded field pod/binder .status.phase
    host delete pod binder >/dev/null
    cp -a "$WORK/$claim/." "$(volume_of $claim)"
  done
  # shellcheck disable=SC2016 # for jq
  expect '' put_back '(.kind == "Secret" and (.metadata.name | test($roots))) | not'
  eventually prints 'RootLost: *' readiness controlplane/demo
  eventually prints 'SecretMissing: *' readiness backup/saved
  expect '' host get secret demo-{ca,proxy,sa,etcd,encryption,backup-key} --ignore-not-found

  step "with the roots, all is adopted, and the old request isn't met again"
  expect '' put_back '.kind == "Secret"'
  await_up_to_date demo
  await_ready backup/saved
  expect "$keys" root_keys demo
  expect "$port" field service/demo '.spec.ports[0].nodePort'
  expect after-restore outside demo get configmaps -l note -o 'jsonpath={.items[*].metadata.name}'
  expect "$location" field backup/saved .status.location
  expect '' jq -r '.items[] | select(.metadata.ownerReferences | not) | "\(.kind)/\(.metadata.name)"' \
    <(host get etcds,kubeapiservers,kubecontrollermanagers,kubeschedulers,kubeconfigs,services,deployments,statefulsets,pods -o json)

  step "a lost root comes back with a restore"
  patch controlplane/demo 'spec: {suspend: true}'
  eventually host delete secret demo-sa
  patch controlplane/demo 'spec: {suspend: null}'
  eventually prints 'RootLost: *' readiness controlplane/demo
  quietly matryoshka restore demo --yes --no-save
  expect "$keys" root_keys demo
}
