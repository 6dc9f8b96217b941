# shellcheck shell=bash
# An IPv6 endpoint, dual-stack ranges, and DNS domains that aren't the default, in the host (host.test) and in the tenant.

prepare() {
  needs_node "it dials the node by IPv6"
  load_control_plane_images "$KUBE_VERSION"
}

tenant() { kubectl --kubeconfig "$WORK/kubeconfig" --cache-dir "$WORK/cache" --request-timeout 20s "$@"; }

served_names() { openssl s_client -connect "$1" </dev/null 2>/dev/null | openssl x509 -noout -ext subjectAltName; }

# mentions TEXT host|tenant [ARGUMENT]
mentions() { "$2" get all,configmaps -o yaml "${@:3}" | matching -c "$1"; }

scenario() {
  install_chart
  restricted_namespace "$NAMESPACE"
  local address=fd00:250::1

  step "IPv6 first, on an IPv6 endpoint"
  control_plane six "version: $KUBE_VERSION, expose: {type: NodePort, host: '$address', nodePort: 30443, ipFamilies: [IPv6]},
    network: {serviceCIDRs: ['fd00:112::/108', 10.112.0.0/16], dnsDomain: tenant.test}"
  await_up_to_date six
  expect "https://\[$address\]:30443" field controlplane/six .status.endpoint
  secret_file six-kubeconfig value >"$WORK/kubeconfig"
  expect_working_controllers web
  expect '*DNS:kubernetes.default.svc.tenant.test*IP Address:FD00:250:0:0:0:0:0:1*' served_names "[$address]:30443"
  expect "$address 30443" tenant get endpointslice kubernetes -o 'jsonpath={..addresses[0]} {..port}'
  expect "*server: *https://\[$address\]:30443*" tenant -n kube-public get configmap cluster-info -o 'jsonpath={.data.kubeconfig}'
  expect 'fd00:112::a 10.112.0.10' tenant -n kube-system get service kube-dns -o 'jsonpath={.spec.clusterIPs[*]}'
  expect_ranges 'fd00:112::* 10.112.*' 'fd00:245::/64 10.245.0.0/24'
  expect '*answers at https*' matryoshka doctor six

  step "neither domain leaks into the other cluster"
  expect 0 mentions host.test tenant --all-namespaces
  expect 0 mentions cluster.local tenant --all-namespaces
  expect 0 mentions cluster.local host
  expect '*kubernetes tenant.test*' tenant -n kube-system get configmap coredns -o 'jsonpath={.data.Corefile}'
  expect '*clusterDomain: tenant.test*' tenant -n kube-system get configmap kubelet-config -o 'jsonpath={.data.kubelet}'
  matryoshka delete six --purge --yes >/dev/null

  step "a second family is added to a running control plane, and the first can't change"
  control_plane four "version: $KUBE_VERSION"
  await_up_to_date four
  patch controlplane/four "spec: {network: {serviceCIDRs: [10.113.0.0/16]}}"
  eventually prints 'InvalidSpec: spec.network.serviceCIDRs: *' readiness controlplane/four
  patch controlplane/four "spec: {network: {serviceCIDRs: [10.112.0.0/16, 'fd00:112::/108']}}"
  await_up_to_date four
  tenant() { within four "$@"; }
  expect_ranges '10.112.* fd00:112::*' '10.245.0.0/24 fd00:245::/64'
}

# expect_ranges SERVICE_PATTERN NODE_PATTERN
expect_ranges() {
  echo '{apiVersion: v1, kind: Service, metadata: {name: both}, spec: {ipFamilyPolicy: RequireDualStack, ports: [{port: 80}]}}' \
    >"$WORK/service.yaml"
  eventually tenant apply -f "$WORK/service.yaml"
  expect "$1" tenant get service both -o 'jsonpath={.spec.clusterIPs[*]}'
  tenant create -f - >/dev/null <<<'{"apiVersion": "v1", "kind": "Node", "metadata": {"name": "worker"}}'
  eventually prints "$2" tenant get node worker -o 'jsonpath={.spec.podCIDRs[*]}'
}
