# shellcheck shell=bash
# The real clusterctl installs Cluster API and our provider. A Cluster from a ClusterClass then gets workers, is upgraded,
# refuses a move, and is deleted and made again. The scenario itself is the infrastructure provider.

. "$REPO/e2e/counterparts.sh"
. "$REPO/e2e/workers.sh"
# shellcheck disable=SC2034 # run.sh reads it
REMOVES_CLUSTER=1
OLD_VERSION=$(kubernetes_patch 1.36)
CLUSTER_API=${MATRYOSHKA_COUNTERPARTS:-}/cluster-api
CLUSTER_API_VERSION=v1.14.0
INFRASTRUCTURE=infrastructure.sandbox.test
SITE=clusters.cluster.x-k8s.io/site

prepare() {
  needs_counterpart cluster-api
  [[ $OLD_VERSION ]] || skip "its upgrade needs Kubernetes 1.36, which isn't packaged"
  "$REPO/scripts/tools.sh" worker "kubernetes-$OLD_VERSION"
  load_control_plane_images "$OLD_VERSION"
  load_control_plane_images "$KUBE_VERSION"
}

clean_up() {
  in_sandbox host_down 41
  in_sandbox host_down 42
  host delete $SITE --ignore-not-found --timeout "${PATIENCE}s" >/dev/null 2>&1 || true
}

clusterctl() {
  CLUSTER_TOPOLOGY=true CLUSTERCTL_DISABLE_VERSIONCHECK=true GOPROXY=off "$CLUSTER_API/clusterctl" --config "$WORK/clusterctl.yaml" "$@"
}

tenant() { within site "$@"; }

install_providers() {
  step "clusterctl installs the core, the kubeadm bootstrap provider and ours"
  local providers=$WORK/providers version kind
  version=v$(sed -n 's/^version: //p' "$CHART/Chart.yaml")
  remove_chart
  in_sandbox provide_images registry.k8s.io/cluster-api/{cluster-api,kubeadm-bootstrap}-controller:$CLUSTER_API_VERSION
  for kind in core:cluster-api bootstrap:bootstrap-kubeadm; do
    install -D -t "$providers/${kind#*:}/$CLUSTER_API_VERSION" "$CLUSTER_API"/{metadata,"${kind%:*}-components"}.yaml
  done
  "$REPO/scripts/provider.sh" "$providers/control-plane-matryoshka/$version" --set "image.repository=docker.io/library/matryoshka,image.tag=$IMAGE_TAG"
  cat >"$WORK/clusterctl.yaml" <<END
providers:
- {name: cluster-api, type: CoreProvider, url: $providers/cluster-api/$CLUSTER_API_VERSION/core-components.yaml}
- {name: kubeadm, type: BootstrapProvider, url: $providers/bootstrap-kubeadm/$CLUSTER_API_VERSION/bootstrap-components.yaml}
- {name: matryoshka, type: ControlPlaneProvider, url: $providers/control-plane-matryoshka/$version/control-plane-components.yaml}
END
  declare_cert_manager
  for kind in Sandbox{Cluster,Machine}{,Template}; do declare_kind $INFRASTRUCTURE v1 "$kind"; done
  kubectl apply -f - >/dev/null <<<"{apiVersion: rbac.authorization.k8s.io/v1, kind: ClusterRole, rules: [{apiGroups: [$INFRASTRUCTURE], resources: ['*'], verbs: ['*']}],
    metadata: {name: sandbox-provider, labels: {cluster.x-k8s.io/aggregate-to-manager: 'true'}}}"
  quietly clusterctl init --control-plane matryoshka
  issue_webhook_certificates
  kubectl wait --all-namespaces --for condition=Available deployments -l cluster.x-k8s.io/provider --timeout "${PATIENCE}s" >/dev/null
}

create_class() {
  host apply -f - >/dev/null <<END
{apiVersion: matryoshka.onmetal.de/v1alpha1, kind: ControlPlaneTemplate, metadata: {name: hosted},
  spec: {template: {spec: {expose: {type: NodePort, host: $NODE_IP}, addons: {$KUBE_PROXY}}}}}
---
{apiVersion: $INFRASTRUCTURE/v1, kind: SandboxClusterTemplate, metadata: {name: sandbox}, spec: {template: {spec: {network: sandbox}}}}
---
{apiVersion: $INFRASTRUCTURE/v1, kind: SandboxMachineTemplate, metadata: {name: sandbox}, spec: {template: {spec: {size: small}}}}
---
{apiVersion: bootstrap.cluster.x-k8s.io/v1beta2, kind: KubeadmConfigTemplate, metadata: {name: workers}, spec: {template: {spec: {joinConfiguration: {
  nodeRegistration: {ignorePreflightErrors: [SystemVerification], kubeletExtraArgs: [{name: provider-id, value: "sandbox://{{ local_hostname }}"}]}}}}}}
---
apiVersion: cluster.x-k8s.io/v1beta2
kind: ClusterClass
metadata: {name: hosted}
spec:
  controlPlane:
    templateRef: {apiVersion: matryoshka.onmetal.de/v1alpha1, kind: ControlPlaneTemplate, name: hosted}
    naming: {template: "{{ .cluster.name }}"}
  infrastructure: {templateRef: {apiVersion: $INFRASTRUCTURE/v1, kind: SandboxClusterTemplate, name: sandbox}}
  workers:
    machineDeployments:
    - class: default
      bootstrap: {templateRef: {apiVersion: bootstrap.cluster.x-k8s.io/v1beta2, kind: KubeadmConfigTemplate, name: workers}}
      infrastructure: {templateRef: {apiVersion: $INFRASTRUCTURE/v1, kind: SandboxMachineTemplate, name: sandbox}}
END
}

# create_cluster VERSION WORKERS
create_cluster() {
  host create -f - >/dev/null <<END
apiVersion: cluster.x-k8s.io/v1beta2
kind: Cluster
metadata: {name: site}
spec:
  clusterNetwork: {pods: {cidrBlocks: [10.246.0.0/16]}, services: {cidrBlocks: [10.128.0.0/16]}}
  topology: {classRef: {name: hosted}, version: v$1, workers: {machineDeployments: [{class: default, name: workers, replicas: $2}]}}
END
  eventually prints 'site-*' field $SITE .spec.infrastructureRef.name
  patch "sandboxcluster/$(field $SITE .spec.infrastructureRef.name)" 'status: {initialization: {provisioned: true}}'
}

# pending_machine VERSION: prints the bootstrap data's Secret and the SandboxMachine of the Machine that has that version.
pending_machine() {
  host get machines.cluster.x-k8s.io -o json | jq -er --arg version "v$1" \
    '.items[].spec | select(.version == $version and .bootstrap.dataSecretName) | "\(.bootstrap.dataSecretName) \(.infrastructureRef.name)"'
}

# provision N VERSION: boots that host with the bootstrap data.
provision() {
  local secret machine
  eventually pending_machine "$2"
  read -r secret machine < <(pending_machine "$2")
  # shellcheck disable=SC2046 # a list of words
  WORKER_VERSION=$2 in_sandbox kubeadm_host_up "$1" "host-$1" "10.246.$1.0/24" $(addon_images "$2")
  secret_file "$secret" value | quietly in_sandbox run_cloud_init "$1" "host-$1"
  patch "sandboxmachine/$machine" "spec: {providerID: 'sandbox://host-$1'}"
  patch "sandboxmachine/$machine" 'status: {initialization: {provisioned: true}}'
}

await_available() { eventually prints True field $SITE '.status.conditions[?(@.type=="Available")].status'; }

scenario() {
  install_providers
  restricted_namespace "$NAMESPACE"
  eventually create_class

  step "a worker joins with the bootstrap provider's data, and the Cluster becomes available"
  create_cluster "$OLD_VERSION" 1
  provision 41 "$OLD_VERSION"
  await_available
  expect '10.246.0.0/24 10.128.0.1' tenant get node/host-41 service/kubernetes -o 'jsonpath={..podCIDR} {..clusterIP}'
  quietly clusterctl get kubeconfig site --namespace "$NAMESPACE"
  mv "$WORK/output" "$WORK/site.conf"
  outside site create configmap kept >/dev/null

  step "an upgrade reaches the control plane, and then replaces the worker"
  patch $SITE "spec: {topology: {version: v$KUBE_VERSION}}"
  provision 42 "$KUBE_VERSION"
  expect "v$KUBE_VERSION" field controlplane/site .status.version
  eventually prints "host-42 v$KUBE_VERSION" tenant get nodes -o 'jsonpath={.items[*].metadata.name} {..kubeletVersion}'
  in_sandbox host_down 41
  await_available
  refused_move

  step "it is deleted and made again, with its data and its keys"
  host delete $SITE --timeout "${PATIENCE}s" >/dev/null
  eventually prints '' host get controlplanes,pods -o name
  create_cluster "$KUBE_VERSION" 0
  await_available
  outside site get configmap kept >/dev/null
}

refused_move() {
  step "clusterctl move copies and deletes nothing"
  local list=(get "clusters.cluster.x-k8s.io,machines.cluster.x-k8s.io,controlplanes,secrets,pvc" -o 'jsonpath={.items[*].metadata.uid}') before mover
  local target=(kubectl --kubeconfig "$WORK/site.conf") unowned='.items[] |= (del(.status, .spec.conversion) | .metadata |= {name, namespace, labels})'
  before=$(host "${list[@]}")
  # The tenant is the target. For clusterctl it needs only the providers' inventory, and the Cluster's CRD.
  kubectl get crd/{providers.clusterctl,clusters}.cluster.x-k8s.io namespace/{capi,capi-kubeadm-bootstrap,matryoshka}-system -o json | jq "$unowned" |
    "${target[@]}" create -f - >/dev/null
  kubectl get providers --all-namespaces -o json | jq "$unowned" >"$WORK/inventory.json"
  eventually "${target[@]}" apply -f "$WORK/inventory.json"
  # It would go on waiting for six minutes.
  clusterctl move --namespace "$NAMESPACE" --to-kubeconfig "$WORK/site.conf" >"$WORK/move.log" 2>&1 &
  mover=$!
  eventually prints '*Move blocked by clusterctl.cluster.x-k8s.io/block-move*' cat "$WORK/move.log"
  pkill -P $mover
  expect "$before" host "${list[@]}"
  expect_failure '*not found' "${target[@]}" get namespace "$NAMESPACE"
  eventually prints 'Paused: *' condition Paused controlplane/site
  outside site get configmap kept >/dev/null

  patch $SITE 'spec: {paused: false}'
  host annotate clusterclasses --all cluster.x-k8s.io/paused- >/dev/null
  await_up_to_date site
}
