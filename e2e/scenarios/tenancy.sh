# shellcheck shell=bash
# A tenant with only the chart's role tries each boundary of docs/security.md.

SERVED=tenancy-neighbour UNSERVED=tenancy-unserved
ROLE=matryoshka:matryoshka-system

prepare() {
  [[ $E2E_PROVIDER == kind || $PROGRAMS != packaged ]] || skip "nothing enforces NetworkPolicies with PROGRAMS=packaged"
  load_images "$CURL_IMAGE"
  load_etcd_image "$(etcd_patch 3.5)"
  load_control_plane_images "$KUBE_VERSION"
}

clean_up() {
  # They have finalizers, and the operator's Role goes with the namespace.
  host delete machines.devops.k8s.io,backups --all --timeout "${PATIENCE}s" >/dev/null 2>&1 || true
  kubectl delete namespace $SERVED $UNSERVED --ignore-not-found --wait=false >/dev/null
}

tenant() { kubectl --kubeconfig "$WORK/tenant.conf" --namespace "$NAMESPACE" "$@"; }

# resource KIND NAME SPEC_FIELDS
resource() {
  local group=matryoshka.onmetal.de/v1alpha1
  [[ $1 != Cluster ]] || group=devops.k8s.io/v1
  echo "{apiVersion: $group, kind: $1, metadata: {name: $2}, spec: {$3}}"
}

try() { resource "$1" tried "$2" | tenant create --dry-run=server -f -; }

scenario() {
  local each
  shopt -s extglob
  eventually prints '' kubectl get namespace $SERVED $UNSERVED --ignore-not-found -o name
  for each in "$NAMESPACE" $SERVED $UNSERVED; do restricted_namespace "$each"; done
  install_chart --set "watchNamespaces={$NAMESPACE,$SERVED},admissionPolicy.enabled=true,networkPolicies.enabled=true"
  host create serviceaccount tenant >/dev/null
  host create rolebinding tenant --clusterrole $ROLE:edit --serviceaccount "$NAMESPACE:tenant" >/dev/null
  as_account tenant
  eventually fails_with '*the rule "images"*' try ControlPlane "version: $KUBE_VERSION, imageRegistry: other.test"
  resource ControlPlane demo "version: $KUBE_VERSION, etcd: {managed: {replicas: 3}}, addons: {sites: {enabled: true}}" | tenant create -f - >/dev/null
  resource Etcd alone '' | kubectl --namespace $SERVED create -f - >/dev/null
  resource Etcd alone '' | kubectl --namespace $UNSERVED create -f - >/dev/null

  rights
  reserved_fields
  references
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

rights() {
  step "the role gives our kinds in one namespace, and nothing else"
  local ability
  for ability in 'get secrets' 'create pods' 'patch configmaps' 'delete networkpolicies' 'patch controlplanes --subresource status' \
    "create controlplanes --namespace $SERVED" 'delete validatingadmissionpolicybindings -A'; do
    # shellcheck disable=SC2086 # a list of words
    expect_failure '*no' tenant auth can-i $ability
  done
}

# refused RULE FIELD KIND SPEC_FIELDS
refused() { expect_failure "*the rule \"$1\" reserves $2 for the platform*" try "$3" "$4"; }

reserved_fields() {
  step "fields that reach the host are refused by the rule that reserves them, in every kind"
  local rule key value plane="version: $KUBE_VERSION" server='hostNetwork: true'
  while read -r rule key value; do
    [[ $key != *.* ]] || value="{${key#*.}: $value}"
    refused "$rule" "apiServer.overlay.spec.$key" ControlPlane "$plane, apiServer: {overlay: {spec: {${key%%.*}: $value}}}"
  done <<'END'
host hostNetwork true
host hostPID true
host hostIPC true
host additionalVolumes [{name: a, hostPath: {path: /}}]
host additionalVolumes [{name: a, csi: {driver: a}}]
host apiServerContainer.additionalPorts [{containerPort: 1, hostPort: 22}]
privilege securityContext {}
privilege apiServerContainer.securityContext {privileged: true}
service-account serviceAccountName other
service-account automountServiceAccountToken true
service-account additionalVolumes [{name: a, projected: {sources: [{serviceAccountToken: {path: t}}]}}]
images additionalContainers [{name: a, image: a}]
images additionalInitContainers [{name: a, image: a}]
images apiServerContainer.additionalVolumeMounts [{name: a, mountPath: /usr/local/bin}]
flags apiServerContainer.additionalEnv [{name: A, value: b}]
placement nodeName a
placement tolerations [{operator: Exists}]
placement priorityClassName system-node-critical
END
  refused images scheduler.image ControlPlane "$plane, scheduler: {image: a}"
  refused flags controllerManager.extraArgs ControlPlane "$plane, controllerManager: {extraArgs: [--v=9]}"
  refused privilege etcd.managed.overlay.spec.etcdContainer.securityContext ControlPlane \
    "$plane, etcd: {managed: {overlay: {spec: {etcdContainer: {securityContext: {privileged: true}}}}}}"
  refused annotations expose.annotations ControlPlane "$plane, expose: {annotations: {a: b}}"
  refused host scheduler.overlay.spec.hostNetwork ControlPlaneTemplate "template: {spec: {scheduler: {overlay: {spec: {$server}}}}}"
  refused host overlay.spec.hostNetwork Etcd "overlay: {spec: {$server}}"
  refused images image KubeScheduler "$plane, componentConfig: {kubeconfigSecret: {name: a}}, image: a"
  refused flags apiServerExtraArgs Cluster "$plane, clusterType: hosted, apiServerExtraArgs: {v: '9'}"
  refused host apiServer.overlay.spec.hostNetwork Cluster "$plane, clusterType: Managed, controlPlane: {apiServer: {overlay: {spec: {$server}}}}"
  expect '* created *' try Cluster "$plane, clusterType: baremetal, machines: [{ip: 192.0.2.1}], apiServerExtraArgs: {v: '9'}"
  expect '* created *' try ControlPlane "$plane, replicas: 2, audit: {}, apiServer: {overlay: {spec: {hostPID: false, nodeSelector: {a: b}}}}"
  await_up_to_date demo
  expect_failure '*the rule "images"*' tenant patch kubeapiserver demo --type merge --patch 'spec: {image: a}'

  step "what the platform has set may stay, and it can lend a rule"
  local change=(tenant patch controlplane demo --type merge --dry-run=server --patch)
  patch controlplane/demo 'spec: {scheduler: {extraArgs: [--v=1]}}'
  expect '* patched*' "${change[@]}" 'spec: {replicas: 2}'
  expect_failure '*the rule "flags"*' "${change[@]}" 'spec: {scheduler: {extraArgs: [--v=9]}}'
  patch controlplane/demo 'spec: {scheduler: {overlay: {spec: {additionalVolumes: [{name: a, emptyDir: {}}],
    schedulerContainer: {additionalVolumeMounts: [{name: a, mountPath: /a}]}}}}}'
  expect_failure '*the rule "images"*' "${change[@]}" 'spec: {scheduler: {overlay: {spec: {additionalVolumes: [{name: a, configMap: {name: a}}]}}}}'
  host create -f - >/dev/null <<<'{apiVersion: rbac.authorization.k8s.io/v1, kind: Role, metadata: {name: flags},
    rules: [{apiGroups: [matryoshka.onmetal.de], resources: [privileges], resourceNames: [flags], verbs: [use]}]}'
  host create rolebinding flags --role flags --serviceaccount "$NAMESPACE:tenant" >/dev/null
  eventually "${change[@]}" 'spec: {scheduler: {extraArgs: [--v=9]}}'
  expect_failure '*the rule "images"*' "${change[@]}" 'spec: {scheduler: {image: a}}'
}

references() {
  step "no reference leads to another namespace's Secret"
  local far="../../$SERVED/secrets/alone-ca" rest="clusters: [], contexts: [], currentContext: ''"
  local users="users: [{name: a, user: {tokenSecret: {name: NAME, key: tls.key}}}], $rest"
  expect_failure '*unknown field "spec.pki.caSecret.namespace"*' try Etcd "pki: {caSecret: {name: alone-ca, namespace: $SERVED}}"
  {
    resource Kubeconfig path "secretName: loot, ${users/NAME/$far}"
    echo ---; resource Kubeconfig name "secretName: loot, ${users/NAME/alone-ca}"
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
  step "the operator serves the listed namespaces, and has no right in any other"
  local as=(auth can-i --as system:serviceaccount:matryoshka-system:matryoshka)
  eventually prints 'Ready: *' kubectl --namespace $SERVED get etcd alone -o 'jsonpath={.status.conditions[0].reason}: {.status.conditions[0].message}'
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
  member=$(field pod/demo-etcd-0 .status.podIP) neighbour=$(NAMESPACE=$SERVED field pod/alone-0 .status.podIP)
  ours=$(platform get pods -l "$OPERATOR" -o json | jq -r '.items[] | select(.metadata.deletionTimestamp | not).status.podIP')
  printf '%s\n' "$NAMESPACE $scheduler $member 2379" "$NAMESPACE $server $member 2380" "$SERVED alone-0 $member 2379" \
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
  install_chart
  eventually prints '+([^ ])' platform get pods -l "$OPERATOR" -o 'jsonpath={.items[*].metadata.name}'
  for each in "$NAMESPACE" $SERVED; do kubectl --namespace "$each" delete networkpolicies --all >/dev/null; done
  forbidden_connections >"$WORK/forbidden"
  while read -ra way; do eventually prints open dial "${way[@]}" </dev/null; done <"$WORK/forbidden"
}
