# shellcheck shell=bash
# With no chart value, a tenant with the chart's role, and the admin inside it, try each boundary of docs/security.md.
# The chart's stricter settings come last.

. "$REPO/e2e/admission.sh"
SERVED=tenancy-neighbour UNSERVED=tenancy-unserved
ROLE=matryoshka:matryoshka-system
SHARED="etcd: {shared: {namespace: $SERVED, name: pool}}"
# A server in the host's network, which writes a line for each connection.
PRIVATE_PORT=9443

prepare() {
  [[ $E2E_PROVIDER == kind || $PROGRAMS != packaged ]] || skip "nothing enforces NetworkPolicies with PROGRAMS=packaged"
  needs_node "it runs a server and agents on the node"
  "$REPO/scripts/tools.sh" proxy "etcd-$ETCD_VERSION"
  load_images "$CURL_IMAGE"
  load_etcd_image "$(etcd_patch 3.5)"
  load_control_plane_images "$KUBE_VERSION"
}

clean_up() {
  # They have finalizers, and the operator's Role goes with the namespace.
  host delete machines.devops.k8s.io,backups --all --timeout "${PATIENCE}s" >/dev/null 2>&1 || true
  kubectl --namespace $SERVED annotate --overwrite etcds --all matryoshka.onmetal.de/protected=false >/dev/null 2>&1 || true
  kubectl delete namespace $SERVED $UNSERVED --ignore-not-found --wait=false >/dev/null
}

# The account `tenant` has the role …:tenant, and `builder` has …:edit.
ACCOUNT=tenant

tenant() { kubectl --kubeconfig "$WORK/$ACCOUNT.conf" --namespace "$NAMESPACE" "$@"; }

tenant_cli() { matryoshka --kubeconfig "$WORK/$ACCOUNT.conf" "$@"; }

# tenant_admin ARGUMENT...: kubectl in demo, with the kubeconfig that the tenant has read.
tenant_admin() { tenant_cli connect demo -- kubectl --cache-dir "$WORK/cache" --request-timeout 30s "$@"; }

neighbour() { NAMESPACE=$SERVED "$@"; }

scenario() {
  local each
  shopt -s extglob
  eventually prints '' kubectl get namespace $SERVED $UNSERVED --ignore-not-found -o name
  for each in "$NAMESPACE" $SERVED $UNSERVED; do restricted_namespace "$each"; done
  install_chart
  for each in tenant:tenant builder:edit; do
    host create serviceaccount "${each%:*}" >/dev/null
    host create rolebinding "${each%:*}" --clusterrole "$ROLE:${each#*:}" --serviceaccount "$NAMESPACE:${each%:*}" >/dev/null
    as_account "${each%:*}"
  done
  : >"$WORK/connections"
  socat "TCP-LISTEN:$PRIVATE_PORT,bind=$NODE_IP,fork,reuseaddr" "SYSTEM:echo connected >>$WORK/connections" 2>/dev/null &
  eventually fails_with '*the rule "images"*' try ControlPlane "version: $KUBE_VERSION, imageRegistry: other.test"
  resource Etcd pool "sharedWith: [$NAMESPACE, $SERVED]" | neighbour host create -f - >/dev/null
  neighbour control_plane other "version: $KUBE_VERSION, $SHARED"

  whole_life
  rights
  reserved_fields
  ACCOUNT=builder reserved_fields_of_other_kinds
  ACCOUNT=builder references
  ACCOUNT=builder machines
  limits
  webhooks
  kubelets
  shared_etcd
  confinement
  connections

  step "the search for leaks finds one"
  {
    secret_file demo-sa tls.key | sed -n 2p
    secret_file demo-encryption encryption.yaml | grep secret:
    secret_file demo-kubeconfig value | grep client-key-data
    within demo create token default
  } >"$WORK/planted"
  expect 4 grep -c . <(leaks "$WORK/planted")
}

whole_life() {
  step "the role is enough to create, connect, back up, restore, delete and undelete"
  quietly tenant_cli create demo --version "$KUBE_VERSION"
  tenant_admin create configmap saved >/dev/null
  quietly tenant_cli backup demo
  tenant_admin delete configmap saved >/dev/null
  quietly tenant_cli restore demo --yes --no-save
  expect configmap/saved tenant_admin get configmap saved -o name
  await_up_to_date demo
  quietly tenant_cli status demo
  quietly tenant_cli doctor demo
  expect_failure '*--purge needs the right to list and delete*' tenant_cli delete demo --purge --yes
  expect '*demo is deleted*' tenant_cli delete demo
  quietly tenant_cli undelete demo
  expect configmap/saved tenant_admin get configmap saved -o name
  tenant patch controlplane demo --type merge --patch 'spec: {etcd: {managed: {replicas: 3}}, addons: {sites: {enabled: true}}}' >/dev/null
}

rights() {
  step "it reads the kubeconfig and no other Secret, and nothing else that it reads holds a key"
  local each
  for each in 'list secrets' 'create pods' 'create pods --subresource exec' 'patch configmaps' 'delete networkpolicies' \
    'patch controlplanes --subresource status' 'create kubeconfigs' 'create machines.devops.k8s.io' 'create rolebindings' \
    "create controlplanes --namespace $SERVED" "get secret/other-kubeconfig --namespace $SERVED" 'delete validatingadmissionpolicybindings -A'; do
    # shellcheck disable=SC2086 # a list of words
    expect_failure '*no' tenant auth can-i $each
  done
  for each in $(host get secrets -o name); do tenant get "$each" -o name 2>/dev/null || true; done >"$WORK/readable"
  expect secret/demo-kubeconfig cat "$WORK/readable"
  tenant get controlplanes,backups,hcpo,etcds,kubeapiservers,kubeconfigs,pods,configmaps,events -o json >"$WORK/readable"
  expect '' leaks "$WORK/readable"

  step "a name that it chooses opens no other Secret, and the right goes with the binding"
  host create secret generic private-kubeconfig >/dev/null
  resource ControlPlane private "version: $KUBE_VERSION, deletionPolicy: Delete, etcd: {managed: {storage: {storageClassName: none}}}" |
    tenant create -f - >/dev/null
  eventually prints 'NotOwned: *' readiness kubeconfig/private
  eventually prints 'NotOwned: *' condition EndpointReady controlplane/private
  expect_failure '*Forbidden*' tenant get secret private-kubeconfig
  tenant delete controlplane private >/dev/null
  host delete rolebinding tenant >/dev/null
  eventually fails_with '*Forbidden*' tenant get secret demo-kubeconfig
  host create rolebinding tenant --clusterrole "$ROLE:tenant" --serviceaccount "$NAMESPACE:tenant" >/dev/null
  eventually tenant get secret demo-kubeconfig

  step "a neighbour's backup is refused"
  neighbour await_up_to_date other
  neighbour quietly matryoshka backup other
  resource Backup stolen "controlPlane: demo, existing: {store: {platform: {}}, path: $SERVED/other}" | tenant create -f - >/dev/null
  eventually prints 'AccessDenied: *' readiness backup/stolen
}

machines() {
  step "a Machine can't name the host's node, or a neighbour's pod or Service"
  local address number=0
  for address in $NODE_IP "$(neighbour field pod/pool-0 .status.podIP)" "$(neighbour field service/pool .spec.clusterIP)"; do
    number=$((number + 1))
    echo "{apiVersion: devops.k8s.io/v1, kind: Machine, metadata: {name: inward-$number},
      spec: {clusterName: demo, machine: {ip: $address, port: $PRIVATE_PORT, username: a, password: b}}}" | tenant create -f - >/dev/null
    eventually prints "AddressRefused: *$address belongs to the host cluster*" readiness "machine/inward-$number"
  done
  expect '' cat "$WORK/connections"
}

limits() {
  step "counts have limits, ranges that nothing enforces are refused, and the metrics need a token"
  expect_failure '*less than or equal to 100*' try ControlPlane "version: $KUBE_VERSION, replicas: 101"
  resource ControlPlane open "version: $KUBE_VERSION, expose: {type: NodePort, host: $NODE_IP, sourceRanges: [192.0.2.0/24]}" | tenant create -f - >/dev/null
  resource ControlPlane squatter "version: $KUBE_VERSION, expose: {type: SharedGateway, host: a.test}" | tenant create -f - >/dev/null
  eventually prints 'InvalidSpec: spec.expose.sourceRanges: *' readiness controlplane/open
  eventually prints 'InvalidSpec: spec.expose.*' readiness controlplane/squatter
  expect '' host get services open squatter --ignore-not-found -o name
  tenant delete controlplanes open squatter >/dev/null
  expect 401 curl --silent --output /dev/null --write-out '%{http_code}' --oauth2-bearer "$(host create token tenant)" \
    "http://$(platform get pods -l "$OPERATOR" -o 'jsonpath={.items[0].status.podIP}'):8080/metrics"
}

# set_webhook URL: demo calls it for each new ResourceQuota.
set_webhook() {
  tenant_admin apply -f - >/dev/null <<<"{apiVersion: admissionregistration.k8s.io/v1, kind: ValidatingWebhookConfiguration, metadata: {name: outward},
    webhooks: [{name: outward.example.test, admissionReviewVersions: [v1], sideEffects: None, clientConfig: {url: '$1'},
    rules: [{apiGroups: [''], apiVersions: [v1], operations: [CREATE], resources: [resourcequotas]}]}]}"
}

call_webhook() { tenant_admin create quota tried --dry-run=server; }

webhooks() {
  step "the admin's webhook reaches neither a server in the host's network nor a neighbour, unless the platform lists it"
  local url
  await_up_to_date demo
  for url in "https://other.$SERVED.svc:6443" "https://$NODE_IP:$PRIVATE_PORT"; do
    set_webhook "$url"
    eventually fails_with "*$url*isn't public or in spec.tunnel.directHosts*" call_webhook
  done
  expect '' cat "$WORK/connections"
  patch controlplane/demo "spec: {tunnel: {directHosts: ['$NODE_IP:$PRIVATE_PORT']}}"
  await_up_to_date demo
  eventually fails_with '!(*directHosts*)' call_webhook
  expect 'connected*' cat "$WORK/connections"
  expect_failure '*the rule "network"*' tenant patch controlplane demo --type merge --patch 'spec: {tunnel: null}'
  tenant_admin delete validatingwebhookconfiguration outward >/dev/null
}

# start_agent NODE: with a token of demo that is bound to that Node.
start_agent() {
  mkdir "$WORK/$1"
  secret_file demo-ca tls.crt >"$WORK/$1/ca.crt"
  tenant_admin --namespace kube-system create token matryoshka-agent --bound-object-kind Node --bound-object-name "$1" >"$WORK/$1/token"
  "$CLI" helper agent --tunnel --credentials "$WORK/$1" --server "$(field service/demo .spec.clusterIP):6443" >"$WORK/$1/log" 2>&1 &
  eventually grep -q 'a tunnel opened' "$WORK/$1/log"
}

# set_address NODE ADDRESS
set_address() {
  tenant_admin patch node "$1" --subresource status --type merge --patch \
    "status: {addresses: [{type: InternalIP, address: $2}], daemonEndpoints: {kubeletEndpoint: {Port: $PRIVATE_PORT}}}" >/dev/null
}

kubelets() {
  step "a node's agent gets no connection to another node's kubelet, even if it claims that address"
  local node call=(tenant_admin get --raw /api/v1/nodes/victim/proxy/healthz)
  eventually prints '+([^ ])' pods kubeapiserver-demo .metadata.name
  : >"$WORK/connections"
  for node in victim rogue; do tenant_admin create -f - >/dev/null <<<"{apiVersion: v1, kind: Node, metadata: {name: $node}}"; done
  set_address victim "$NODE_IP"
  start_agent rogue
  eventually fails_with '*no node agent is connected from node victim*' "${call[@]}"
  set_address rogue "$NODE_IP"
  eventually fails_with '*the Nodes rogue and victim both have the address*' "${call[@]}"
  expect '' cat "$WORK/connections"
  tenant_admin delete node rogue >/dev/null
  start_agent victim
  eventually fails_with '!(*agent*|*both have*)' "${call[@]}"
  expect 'connected*' cat "$WORK/connections"
  tenant_admin delete node victim >/dev/null
}

# field_of NUMBER HEX: a protobuf field of up to 127 bytes, as hex.
field_of() { printf '%02x%02x%s' $(($1 << 3 | 2)) $((${#2} / 2)) "$2"; }

# nested_put KEY: prints etcd's status for a write inside a nested transaction, which etcdctl can't make.
nested_put() {
  local message number
  message=$(field_of 1 "$(printf %s "$1" | od -An -v -tx1 | tr -d ' \n')")
  # From the inside out: the operation `put`, the branch `success`, the operation `txn`, and `success` again.
  for number in 2 2 4 2; do message=$(field_of $number "$message"); done
  # shellcheck disable=SC2001 # each pair of digits gets a prefix
  printf %b "$(printf '00%08x%s' $((${#message} / 2)) "$message" | sed 's/../\\x&/g')" |
    curl --silent --insecure --http2 --cert "$WORK/tls.crt" --key "$WORK/tls.key" --header 'content-type: application/grpc' --data-binary @- \
      --dump-header - --output /dev/null "https://$(neighbour field service/pool .spec.clusterIP):2379/etcdserverpb.KV/Txn" |
    tr -d '\r' | sed -n 's/^grpc-status: //p'
}

shared_etcd() {
  step "on a shared etcd, its certificate writes only its own keys, and is useless after a rotation, which is backed up"
  local file own denied=7
  resource ControlPlane guest "version: $KUBE_VERSION, deletionPolicy: Delete, $SHARED" | tenant create -f - >/dev/null
  await_up_to_date guest
  for file in tls.crt tls.key; do secret_file "$(field kubeapiserver/guest .spec.etcd.keySecret.name)" $file >"$WORK/$file"; done
  own=$(field controlplane/guest '.status.sharedKeys[0].prefix')
  expect 0 nested_put "${own}planted"
  expect $denied nested_put "$(neighbour field controlplane/other '.status.sharedKeys[0].prefix')planted"
  eventually prints 'BackedUp: *' condition BackedUp controlplane/guest
  quietly tenant_cli rotate guest --only etcd-ca --yes
  expect $denied nested_put "${own}planted"
  eventually prints '*True True*' host get backups -l matryoshka.onmetal.de/cause=schedule,matryoshka.onmetal.de/control-plane=guest \
    -o 'jsonpath={.items[*].status.conditions[0].status}'
  expect configmap/rotated within guest create configmap rotated -o name

  step "the shared etcd and its namespace can't be deleted while it has that tenant"
  neighbour eventually prints "$NAMESPACE" field etcd/pool .status.usedBy
  eventually fails_with "*holds the data of a control plane in namespace $NAMESPACE*" neighbour host delete etcd pool --dry-run=server
  eventually fails_with "*holds the data of a control plane in namespace $NAMESPACE*" kubectl delete namespace $SERVED --dry-run=server
  quietly tenant_cli delete guest
  eventually neighbour host delete etcd pool --dry-run=server

  step "a neighbour's pod can't reach its own etcd"
  expect blocked dial $SERVED pool-0 "$(field pod/demo-etcd-0 .status.podIP)" 2379
}

references() {
  step "no reference leads to another namespace's Secret"
  local far="../../$SERVED/secrets/pool-ca" rest="clusters: [], contexts: [], currentContext: ''"
  local users="users: [{name: a, user: {tokenSecret: {name: NAME, key: tls.key}}}], $rest"
  expect_failure '*unknown field "spec.pki.caSecret.namespace"*' try Etcd "pki: {caSecret: {name: pool-ca, namespace: $SERVED}}"
  {
    resource Kubeconfig path "secretName: loot, ${users/NAME/$far}"
    echo ---; resource Kubeconfig name "secretName: loot, ${users/NAME/pool-ca}"
    echo ---; resource KubeCertificate path "secretName: loot, issuerSecret: {name: $far}"
    echo ---; resource Backup path "controlPlane: ../../$SERVED/controlplanes/demo"
  } | sed '1i ---' | tenant create -f - >/dev/null
  eventually prints 'InvalidSpec: *tokenSecret: * is not a valid name: *' readiness kubeconfig/path
  eventually prints 'SecretMissing: *' readiness kubeconfig/name
  eventually prints 'InvalidSpec: spec.issuerSecret: * is not a valid name: *' readiness kubecertificate/path
  eventually prints 'InvalidSpec: spec.controlPlane: * is not a valid name: *' readiness backup/path
  expect_failure '*not found' host get secret loot

  step "nor may a resource take over what is another's, or have the operator dial its own pod"
  resource Kubeconfig over "secretName: demo-ca, users: [], $rest" | tenant create -f - >/dev/null
  eventually prints 'NotOwned: Secret "demo-ca" belongs to ControlPlane/demo*' readiness kubeconfig/over
  echo '{apiVersion: devops.k8s.io/v1, kind: Machine, metadata: {name: inward},
    spec: {clusterName: demo, machine: {ip: 127.0.0.1, port: 8080, username: a, password: b}}}' | tenant create -f - >/dev/null
  eventually prints 'AddressRefused: *' readiness machine/inward
}

confinement() {
  step "with watchNamespaces, the operator serves the listed namespaces, and has no right in any other"
  install_chart --set "watchNamespaces={$NAMESPACE,$SERVED},networkPolicies.enabled=true"
  resource Etcd alone '' | kubectl --namespace $UNSERVED create -f - >/dev/null
  local as=(auth can-i --as system:serviceaccount:matryoshka-system:matryoshka)
  eventually prints 'Ready: *' kubectl --namespace $SERVED get etcd pool -o 'jsonpath={.status.conditions[0].reason}: {.status.conditions[0].message}'
  expect '' kubectl --namespace $UNSERVED get etcd alone -o 'jsonpath={.status}'
  expect_failure '*no matryoshka operator watches*' "$CLI" doctor --namespace $UNSERVED
  expect '*matryoshka-system/matryoshka is running*' matryoshka doctor
  expect yes kubectl "${as[@]}" get secrets --namespace $SERVED
  for place in "--namespace=$UNSERVED" --namespace=matryoshka-system -A; do expect_failure no kubectl "${as[@]}" list secrets "$place"; done
  platform logs deployment/matryoshka >"$WORK/operator.log"
  expect '' matching -E '"level":"(WARN|ERROR)".*forbidden' "$WORK/operator.log"
}

# dial NAMESPACE POD ADDRESS PORT: from inside that pod, through a container that joins it. Prints `open` or `blocked`.
dial() {
  local probe=(kubectl --namespace "$1" exec "$2" -c probe --) status=0
  if [[ -z $(kubectl --namespace "$1" get pod "$2" -o 'jsonpath={.spec.ephemeralContainers}') ]]; then
    kubectl --namespace "$1" debug "$2" --container probe --image "$CURL_IMAGE" --profile restricted -- sleep 3600 >/dev/null 2>&1
  fi
  eventually "${probe[@]}" true
  # Each port that is dialled has a server, so only a dropped packet leaves the connection unmade.
  "${probe[@]}" curl --silent --output /dev/null --connect-timeout 3 --max-time 5 --write-out '%{time_connect}' \
    "http://$3:$4" >"$WORK/dialled" 2>/dev/null || status=$?
  if [[ $(<"$WORK/dialled") == *[1-9]* ]]; then echo open; else ((status == 28)) && echo blocked; fi
}

# Prints the arguments of `dial` for each connection that no policy allows.
forbidden_connections() {
  local server scheduler member neighbour ours
  server=$(pods kubeapiserver-demo .metadata.name)
  scheduler=$(pods kubescheduler-demo-scheduler 'select(.metadata.deletionTimestamp | not).metadata.name')
  member=$(field pod/demo-etcd-0 .status.podIP) neighbour=$(NAMESPACE=$SERVED field pod/pool-0 .status.podIP)
  ours=$(platform get pods -l "$OPERATOR" -o json | jq -r '.items[] | select(.metadata.deletionTimestamp | not).status.podIP')
  printf '%s\n' "$NAMESPACE $scheduler $member 2379" "$NAMESPACE $server $member 2380" "$SERVED pool-0 $member 2379" \
    "$NAMESPACE $server $neighbour 2379" "$NAMESPACE $server $ours 8080"
}

connections() {
  step "with the NetworkPolicies enforced, a backup works, and so does every part"
  resource Backup saved 'controlPlane: demo' | tenant create -f - >/dev/null
  await_ready backup/saved
  await_up_to_date demo
  expect 'SitesReady: *' condition SitesReady controlplane/demo

  step "the pods reach nothing else in the host"
  local way each
  expect open dial "$NAMESPACE" "$(pods kubeapiserver-demo .metadata.name)" "$(field pod/demo-etcd-0 .status.podIP)" 2379
  forbidden_connections >"$WORK/forbidden"
  while read -ra way; do expect blocked dial "${way[@]}" </dev/null; done <"$WORK/forbidden"
  # Enforcers differ in whether a pod reaches its own node, and nothing here may dial a metadata address.
  expect "*169.254.0.0/16*" field networkpolicy/matryoshka-egress '.spec.egress[*].to[*].ipBlock.except'
  expect '0.0.0.0/0 2000::/3' field networkpolicy/matryoshka-egress '.spec.egress[*].to[*].ipBlock.cidr'

  step "without the policies, each of those connections is made"
  install_chart --set networkPolicies.protectEtcd=false
  eventually prints '+([^ ])' platform get pods -l "$OPERATOR" -o 'jsonpath={.items[*].metadata.name}'
  for each in "$NAMESPACE" $SERVED; do kubectl --namespace "$each" delete networkpolicies --all >/dev/null; done
  forbidden_connections >"$WORK/forbidden"
  while read -ra way; do eventually prints open dial "${way[@]}" </dev/null; done <"$WORK/forbidden"
}
