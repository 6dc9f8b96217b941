# shellcheck shell=bash
# A pool takes hosts from an inventory, changes and replaces them, and the tenant's groups sort the nodes into sites.

. "$REPO/e2e/hosts.sh"
NORTH=10.250.0.11 SOUTH=10.250.0.12

prepare() {
  prepare_hosts
  load_control_plane_images "$KUBE_VERSION"
}

clean_up() {
  abandon_machines
  in_sandbox host_down 11
  in_sandbox host_down 12
}

tenant() { within site "$@"; }

# nodes JQ: a value of each of the tenant's nodes, on one line.
nodes() { tenant get nodes -o json | jq -r "[.items[] | $1] | join(\" \")"; }

ready_nodes() { nodes '.metadata.name + "=" + .status.conditions[-1].status'; }

scale() { host scale nodedeployment rack --replicas "$1" >/dev/null; }

await_pool() { eventually prints 'UpToDate: *' condition UpToDate nodedeployment/rack; }

scenario() {
  install_chart
  restricted_namespace "$NAMESPACE"
  offer_downloads "docker.io/library/matryoshka:$IMAGE_TAG"
  control_plane site "version: $KUBE_VERSION, deletionPolicy: Delete, expose: {type: NodePort, host: $NODE_IP},
    addons: {sites: {enabled: true}, coreDNS: {enabled: false}, $KUBE_PROXY}"
  local number zone
  for zone in 11:north 12:south; do
    number=${zone%:*}
    in_sandbox equipped_host_up "$number" "$KUBE_VERSION"
    authorize_key "$number" /root
    traces "$number" >"$WORK/traces-$number"
    host create -f - >/dev/null <<END
{apiVersion: matryoshka.onmetal.de/v1alpha1, kind: SSHHost, metadata: {name: ${zone#*:}},
 spec: {ip: 10.250.0.$number, credentialsSecret: {name: key}, labels: {topology.kubernetes.io/zone: ${zone#*:}}}}
END
  done
  host create -f - >/dev/null <<END
{apiVersion: matryoshka.onmetal.de/v1alpha1, kind: NodeDeployment, metadata: {name: rack}, spec: {clusterName: site,
 template: {labels: {tier: one}, cloud: {hosts: {feature: {files: [$NETWORK_FILE]}, $HOST_SETTINGS}}}}}
END
  await_up_to_date site
  await_pool
  expect '' nodes .metadata.name

  growing
  sites
  shrinking
  replacing

  step "with the add-on off its controller goes, and the tenant's groups stay"
  patch controlplane/site 'spec: {addons: {sites: {enabled: false}}}'
  eventually prints '' host get deployment/site-sites secret/site-sites{,-kubeconfig} --ignore-not-found
  eventually prints '' tenant get clusterrolebinding matryoshka:sites --ignore-not-found
  tenant get nodegroup site >/dev/null

  step "deleting the pool leaves its host clean"
  host delete nodedeployment rack >/dev/null
  expect '' nodes .metadata.name
  diff "$WORK/traces-12" <(traces 12)
}

growing() {
  step "the pool grows from none to two, and can't to three"
  scale 2
  await_pool
  expect "$NORTH=True $SOUTH=True" ready_nodes
  expect '2 2 2' field nodedeployment/rack '.status.replicas} {.status.updatedReplicas} {.status.readyReplicas'
  scale 3
  eventually prints 'TooFewHosts: spec.replicas: the pool has 2 host(s) and needs 1 more*' readiness nodedeployment/rack
  scale 2

  step "a label rolls over both"
  patch nodedeployment/rack 'spec: {template: {labels: {tier: null, grade: two}}}'
  await_pool
  expect '/two /two' nodes '.metadata.labels | "\(.tier // "")/\(.grade)"'
}

sites() {
  step "a group in the tenant sorts the nodes into sites"
  expect 'SitesReady: *' condition SitesReady controlplane/site
  tenant apply -f - <"$REPO/examples/sites.yaml" >/dev/null
  eventually prints 'north south' nodes .metadata.labels.site
  eventually prints 'north south' tenant get nodegroup site -o 'jsonpath={.status.workloadstatus[0].readyunit[*]}'
  eventually prints "1/1 $SOUTH" tenant get nodeunit south -o 'jsonpath={.status.readyrate} {.status.readynodes[*]}'
  tenant label node $SOUTH example.com/camera=true >/dev/null
  eventually prints example.com/camera nodes '.spec.taints[]?.key'
  tenant delete nodeunit cameras >/dev/null
  eventually prints '' nodes '.spec.taints[]?.key'
  expect '' kubectl get crd nodeunits.site.superedge.io --ignore-not-found
}

shrinking() {
  step "the pool shrinks to one, and the site without nodes goes"
  scale 1
  await_pool
  expect "$NORTH=True" ready_nodes
  diff "$WORK/traces-12" <(traces 12)
  eventually prints nodeunit.site.superedge.io/north tenant get nodeunits -o name
}

replacing() {
  step "a spare replaces a host whose node stays NotReady"
  patch nodedeployment/rack 'spec: {template: {cloud: {hosts: {replaceAfter: 20s}}}}'
  on 11 systemctl stop kubelet
  eventually prints "$SOUTH=True" ready_nodes
  await_pool
  expect '20*' field sshhost/north '.metadata.annotations.matryoshka\.onmetal\.de/failed-at'
  eventually prints south nodes .metadata.labels.site
}
