# shellcheck shell=bash
# Two ControlPlanes in one restricted namespace: they work, keep apart, keep their data, and go.

OLDEST_VERSION=$(kubernetes_patch "${MINORS%% *}")
OPENSSL_IMAGE=docker.io/alpine/openssl:3.3.2

prepare() {
  load_control_plane_images "$KUBE_VERSION"
  load_control_plane_images "$OLDEST_VERSION"
  load_images $OPENSSL_IMAGE "$CURL_IMAGE"
}

tenant() { within "$TENANT" "$@"; }

scenario() {
  install_chart
  restricted_namespace "$NAMESPACE"
  matryoshka doctor >/dev/null

  step "the one-field object becomes ready, on $KUBE_VERSION and on $OLDEST_VERSION"
  example_file control-plane.yaml | host apply -f - >/dev/null
  expect '*✓ etcd*✓ scheduler*old is ready at*' matryoshka create old --version "$OLDEST_VERSION"
  await_up_to_date demo
  for TENANT in old demo; do
    expect_working_controllers web
    joining
  done
  expect "*Server Version: v$OLDEST_VERSION*" within old version
  expect "true v$KUBE_VERSION 1 1 1" field controlplane/demo \
    '.status.initialization.controlPlaneInitialized} {.status.versions[*].version} {.status.versions[*].replicas} {.status.availableReplicas} {.status.upToDateReplicas'
  expect 'Available: *' condition Available controlplane/demo
  commands
  separation
  deletion_with_data old

  addons
  lost_pods
  return_after_deletion
  aggregation
  # The namespace is deleted with this one running.
}

commands() {
  step "the commands"
  expect "NAME*demo*True*UpToDate*v$KUBE_VERSION*https://demo.$NAMESPACE.svc:6443*old*" matryoshka list
  expect '✓ demo*✓ etcd*demo-etcd-0*leader*✓ scheduler*demo-ca*expires in 9y*demo-etcd-member*' matryoshka status demo
  expect '*✓ from here*through a port-forward*' matryoshka doctor demo
  local status=0
  matryoshka connect demo -- sh -c 'exit 7' || status=$?
  expect 7 echo $status
  echo value | matryoshka etcdctl demo -- put /note >/dev/null
  expect value matryoshka etcdctl demo-etcd -- get /note --print-value-only
  ! matryoshka etcdctl demo -- no-such-command 2>/dev/null || die "etcdctl's exit status is lost"
}

# curl_with SECRET CA_SECRET URL: from a pod, with one's certificate and another's trust.
curl_with() {
  local files
  files=$(jq -n --arg client "$1" --arg trust "$2" '{projected: {sources: [
    {secret: {name: $client, items: [{key: "tls.crt", path: "crt"}, {key: "tls.key", path: "key"}]}},
    {secret: {name: $trust, items: [{key: "ca.crt", path: "ca"}]}}]}}')
  restricted_pod client "$CURL_IMAGE" "$files" curl --silent --output /dev/null --write-out '%{http_code}' \
    --cacert /volume/ca --cert /volume/crt --key /volume/key "$3"
  eventually prints '[SF]*' field pod/client .status.phase
  host logs client
  host delete pod client --wait >/dev/null
}

separation() {
  step "one's credentials fail on the other's API and etcd, and an API's on its own etcd"
  expect 200 curl_with demo-admin demo-admin https://demo:6443/api
  expect 401 curl_with old-admin demo-admin https://demo:6443/api
  # etcd's own NetworkPolicy would stop the client before its certificate is checked.
  host create -f - >/dev/null <<<'{apiVersion: networking.k8s.io/v1, kind: NetworkPolicy, metadata: {name: admit-client},
    spec: {podSelector: {matchLabels: {matryoshka.onmetal.de/app: etcd-demo-etcd}}, ingress: [{from: [{podSelector: {}}]}]}}'
  # That is gRPC's answer to anything else.
  expect 415 curl_with demo-etcd-client demo-etcd-client https://demo-etcd:2379/version
  expect 000 curl_with old-etcd-client demo-etcd-client https://demo-etcd:2379/version
  expect 000 curl_with demo-admin demo-etcd-client https://demo-etcd:2379/version
  expect_failure '*Unauthorized*' as_bearer "$(within old create token default)" get --raw /api
  expect '*"versions"*' as_bearer "$(within demo create token default)" get --raw /api
}

# as_bearer TOKEN ARGUMENT...: kubectl with no certificate. An empty token is nobody's.
as_bearer() {
  # shellcheck disable=SC2016 # for the inner shell
  matryoshka connect "$TENANT" -- sh -c 'kubectl config unset users >/dev/null && exec kubectl "$@"' - \
    --token "$1" --request-timeout 20s "${@:2}"
}

joining() {
  local token
  token=$(matryoshka join-command "$TENANT" -o json | jq -r .token)
  eventually prints "*jws-kubeconfig-${token%.*}*" anonymously /api/v1/namespaces/kube-public/configmaps/cluster-info
  expect '*"code": 40[13]*' anonymously /api/v1/namespaces
  expect 'configmap/kubeadm-config*kubelet-config' as_bearer "$token" -n kube-system get configmap kubeadm-config kubelet-config -o name
  expect yes as_bearer "$token" auth can-i create certificatesigningrequests --all-namespaces
}

anonymously() {
  # shellcheck disable=SC2016 # for the inner shell
  matryoshka connect "$TENANT" -- sh -c 'curl --silent --insecure "$(kubectl config view -o "jsonpath={..server}")$0"' "$1"
}

# An extension that admits only the front proxy's certificate, and sits at an address that the API server can reach.
aggregation() {
  step "with the tunnel off, the aggregation layer leads straight to an extension's server"
  eventually prints '' system get daemonsets -l k8s-app=matryoshka-agent -o name
  local trusted
  trusted=$(tenant -n kube-system get configmap extension-apiserver-authentication -o 'jsonpath={.data.requestheader-client-ca-file}')
  host create configmap extension --from-literal "ca.crt=$trusted" >/dev/null
  restricted_pod extension $OPENSSL_IMAGE '{"configMap": {"name": "extension"}}' sh -c '
    mkdir -p /tmp/apis/test.example && cd /tmp
    echo "{\"kind\": \"APIResourceList\", \"groupVersion\": \"test.example/v1\", \"resources\": []}" >apis/test.example/v1
    openssl req -config /dev/null -x509 -newkey rsa:2048 -nodes -subj /CN=extension -keyout key -out crt
    exec openssl s_server -accept 8443 -key key -cert crt -WWW -Verify 1 -verify_return_error -CAfile /volume/ca.crt'
  eventually prints Running field pod/extension .status.phase
  tenant create -f - >/dev/null <<END
{apiVersion: v1, kind: Service, metadata: {name: extension}, spec: {ports: [{name: https, port: 443}]}}
---
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata: {name: extension, labels: {kubernetes.io/service-name: extension}}
addressType: IPv4
endpoints: [{addresses: ["$(field pod/extension .status.podIP)"]}]
ports: [{name: https, port: 8443}]
---
apiVersion: apiregistration.k8s.io/v1
kind: APIService
metadata: {name: v1.test.example}
spec:
  {group: test.example, version: v1, groupPriorityMinimum: 1, versionPriority: 1, insecureSkipTLSVerify: true,
   service: {namespace: default, name: extension}}
END
  eventually prints '*test.example/v1*' tenant get --raw /apis/test.example/v1
  tenant delete apiservice v1.test.example >/dev/null
  host delete pod/extension configmap/extension >/dev/null
}

system() { tenant --namespace kube-system "$@"; }

addons() {
  step "the tenant's changes to an add-on stay, and one that is switched off goes"
  system scale deployment coredns --replicas 5 >/dev/null
  system patch configmap coredns --patch 'data: {Corefile: theirs}' >/dev/null
  patch controlplane/demo 'spec: {addons: {coreDNS: {image: mirror.example/dns:2}, kubeProxy: {enabled: false}}}'
  eventually prints '5 mirror.example/dns:2' system get deployment coredns -o 'jsonpath={.spec.replicas} {..image}'
  eventually prints '' system get daemonsets -l k8s-app=kube-proxy -o name
  expect theirs system get configmap coredns -o 'jsonpath={.data.Corefile}'
}

lost_pods() {
  step "the data survives the loss of every pod"
  host delete pods --all --grace-period 1 >/dev/null
  eventually tenant get deployment web
  await_up_to_date demo
}

return_after_deletion() {
  step "deleted and made anew, it has the same data, and takes the old kubeconfig"
  local uid
  uid=$(tenant get deployment web -o 'jsonpath={.metadata.uid}')
  patch controlplane/demo 'spec: {expose: {type: NodePort, host: 127.0.0.1, nodePort: 30443}}'
  eventually prints https://127.0.0.1:30443 field controlplane/demo .status.endpoint
  matryoshka kubeconfig demo >"$WORK/old"
  expect '*These are kept*data-demo-etcd-0*demo-record*demo-ca*' matryoshka delete demo
  eventually prints '' except_backups matryoshka,pods,services
  control_plane demo "version: $KUBE_VERSION, expose: {type: NodePort, host: 127.0.0.1, advertiseAddress: 192.0.2.1}, tunnel: {enabled: false}"
  await_ready controlplane/demo
  expect "$uid" kubectl --kubeconfig "$WORK/old" --server "https://127.0.0.1:$TENANT_PORT" get deployment web -o 'jsonpath={.metadata.uid}'
}

# except_backups KINDS: their objects, without the Backups and the Secrets of those.
except_backups() { host get "$1" -o name | matching -vE '^backup\.|^secret/.*-contents$'; }

leftovers() { except_backups matryoshka,all,secrets,configmaps,pvc,pdb,controllerrevisions | matching "[/-]$1"; }

deletion_with_data() {
  step "Delete leaves only the backup that nobody has asked for"
  eventually prints 'BackedUp: *' condition BackedUp "controlplane/$1"
  patch "controlplane/$1" 'spec: {deletionPolicy: Delete}'
  await_up_to_date "$1"
  host delete controlplane "$1" >/dev/null
  eventually prints '' leftovers "$1"

  step "that backup brings it back"
  expect "*Restored Backup*$1 is ready." matryoshka undelete "$1"
  matryoshka delete "$1" >/dev/null
}
