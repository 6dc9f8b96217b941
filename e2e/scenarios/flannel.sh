# shellcheck shell=bash
# Two bare hosts become a kubeadm cluster with the flannel that we render, and their pods reach each other.

. "$REPO/e2e/hosts.sh"
NODES_OF_METAL=(24 25)

prepare() {
  needs_counterpart flannel
  prepare_hosts
}

clean_up() {
  local number
  abandon_machines
  for number in "${NODES_OF_METAL[@]}"; do in_sandbox host_down "$number"; done
}

# serve N: a pod on that host, which answers with the client's address.
serve() {
  # shellcheck disable=SC2016 # the pod's shell expands it
  outside metal run "on-$1" --image "$CURL_IMAGE" --overrides "{\"spec\": {\"nodeName\": \"10.250.0.$1\", \"securityContext\": {\"runAsUser\": 0}}}" --command -- sh -ec \
    'mkdir -p /www/cgi-bin; printf "#!/bin/sh\necho\necho \$REMOTE_ADDR\n" >/www/cgi-bin/client; chmod +x /www/cgi-bin/client; exec httpd -f -h /www' >/dev/null
}

address_of() { outside metal get "pod/on-$1" -o "jsonpath={.status.podIPs[$2].ip}"; }

scenario() {
  local number family server PATIENCE=600
  install_chart
  restricted_namespace "$NAMESPACE"
  # shellcheck disable=SC2046 # a list of words
  offer_downloads registry.k8s.io/etcd:3.7.0-0 registry.k8s.io/kube-{apiserver,controller-manager,scheduler}:v"$KUBE_VERSION" \
    $(grep -o 'ghcr.io/flannel-io/[^"]*' "$REPO/src/render/images.rs" | sort -u)
  for number in "${NODES_OF_METAL[@]}"; do
    in_sandbox bare_host_up "$number"
    authorize_key "$number" /root
    on "$number" sh -ec "ip address add fd00:250::$number/64 dev eth0 nodad; ip route add default via fd00:250::1"
  done

  step "two hosts become a dual-stack cluster with flannel"
  # nf_conntrack_max is machine-wide.
  devops Cluster metal "clusterType: baremetal, version: $KUBE_VERSION, machines: [{ip: 10.250.0.24, credentialsSecret: {name: key}}],
    ${HOST_SETTINGS/mirrors: {/mirrors: {ghcr.io: {endpoints: [\'$DOWNLOADS_URL\']\}, }, clusterCIDR: '10.245.0.0/16,fd00:245::/56',
    features: {enableMasterSchedule: true, hooks: {cniInstall: flannel}}, kubeadm: {KubeProxyConfiguration: {oomScoreAdj: 0, conntrack: {maxPerCore: 0}}}"
  devops Machine worker "clusterName: metal, machine: {ip: 10.250.0.25, credentialsSecret: {name: key}}"
  eventually prints Running standing machine/worker

  step "pods on different hosts reach each other from their own addresses, in both families"
  for number in "${NODES_OF_METAL[@]}"; do serve "$number"; done
  outside metal wait --for condition=Ready pods --all --timeout "${PATIENCE}s" >/dev/null
  for family in 0 1; do
    server=$(address_of 25 $family)
    [[ $server != *:* ]] || server=[$server]
    eventually prints "*$(address_of 24 $family | sed 's/.*:://')*" outside metal exec on-24 -- curl --silent --max-time 5 "http://$server/cgi-bin/client"
  done
}
