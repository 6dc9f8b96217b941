# shellcheck shell=bash
# One field gives a control plane on a strict host with no way out, through the default class.

. "$REPO/e2e/backups.sh"
. "$REPO/e2e/proxy.sh"
MIRROR=mirror.test/k8s
ASSIGNED_ID=1000690000
TAINT=pool=control-planes:NoSchedule

prepare() {
  prepare_backups
  "$REPO/scripts/tools.sh" proxy gitops "kubernetes-$KUBE_VERSION"
  load_images "registry.k8s.io/kube-proxy:v$KUBE_VERSION" "$(core_dns_image "$KUBE_VERSION")" "$(pause_image "$KUBE_VERSION")"
}

images() { node_exec "$FIRST_NODE" ctr --namespace k8s.io images "$@"; }

listed() { "$CLI" images --version "$KUBE_VERSION" --helper-image "matryoshka:$IMAGE_TAG" --image-registry $MIRROR; }

clean_up() {
  kubectl taint node "$FIRST_NODE" $TAINT- >/dev/null 2>&1 || true
  images tag "$MIRROR/matryoshka:$IMAGE_TAG" "docker.io/library/matryoshka:$IMAGE_TAG" >/dev/null 2>&1 || true
  host annotate controlplanes --all matryoshka.onmetal.de/protected- >/dev/null 2>&1 || true
  kubectl delete --ignore-not-found controlplaneclass/standard {mutating,validating}admissionpolicy{,binding}/strict-host >/dev/null 2>&1 || true
}

# The node's own sandbox image stays.
move_images_to_mirror() {
  local official mirrored
  while read -r official mirrored; do
    [[ $official == */* ]] || official=docker.io/library/$official
    images tag --force "$official" "$mirrored" >/dev/null
    [[ $official == */pause:* ]] || images remove "$official" >/dev/null
  done < <(listed)
  DIGEST=$(images list "name==$MIRROR/kube-scheduler:v$KUBE_VERSION" | awk 'NR == 2 {print $3}')
  images tag --force "$MIRROR/kube-scheduler:v$KUBE_VERSION" "$MIRROR/kube-scheduler@$DIGEST" >/dev/null
}

# As OpenShift does, it gives a pod the namespace's IDs unless that asks for others.
make_host_strict() {
  kubectl taint node "$FIRST_NODE" $TAINT --overwrite >/dev/null
  kubectl label node "$FIRST_NODE" pool=control-planes >/dev/null
  host create quota limits --hard limits.cpu=20,limits.memory=20Gi,requests.cpu=2,requests.memory=4Gi >/dev/null
  kubectl apply -f - >/dev/null <<END
{apiVersion: scheduling.k8s.io/v1, kind: PriorityClass, metadata: {name: control-planes}, value: 1000}
---
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingAdmissionPolicy
metadata: {name: strict-host}
spec:
  reinvocationPolicy: Never
  matchConstraints:
    namespaceSelector: {matchExpressions: [{key: kubernetes.io/metadata.name, operator: In, values: [$NAMESPACE, matryoshka-system]}]}
    resourceRules: [{apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods]}]
  matchConditions: [{name: unset, expression: "!has(object.spec.securityContext.runAsUser) && !has(object.spec.securityContext.fsGroup)"}]
  mutations:
  - patchType: ApplyConfiguration
    applyConfiguration:
      expression: "Object{spec: Object.spec{securityContext: Object.spec.securityContext{runAsUser: $ASSIGNED_ID, fsGroup: $ASSIGNED_ID}}}"
---
{apiVersion: admissionregistration.k8s.io/v1, kind: MutatingAdmissionPolicyBinding, metadata: {name: strict-host}, spec: {policyName: strict-host}}
END
  eventually prints "*runAsUser: $ASSIGNED_ID*" platform run probe --image none --dry-run=server -o yaml \
    --overrides '{"spec": {"securityContext": {"runAsNonRoot": true, "seccompProfile": {"type": "RuntimeDefault"}},
      "containers": [{"name": "probe", "image": "none", "securityContext": {"allowPrivilegeEscalation": false, "capabilities": {"drop": ["ALL"]}}}]}}'
}

# of_all_pods JQ: the distinct values among all that have been in the namespace.
of_all_pods() { jq -rs "map($1) | unique | join(\" \")" "$WORK/pods.json"; }

scenario() {
  restricted_namespace "$NAMESPACE"
  restricted_namespace matryoshka-system
  move_images_to_mirror
  make_host_strict
  install_chart --set imageRegistry=$MIRROR,admissionPolicy.enabled=true --set-json 'tolerations=[{"key": "pool", "operator": "Exists"}]'
  expect "*image: $MIRROR/matryoshka:$IMAGE_TAG*runAsUser: $ASSIGNED_ID*" platform get pods -l "$OPERATOR" -o yaml
  start_s3
  start_private_site "${S3_URL##*:}"
  give_secrets
  host create secret generic private-ca --from-file "$WORK/site/ca.crt" >/dev/null
  host create secret docker-registry mirror --docker-server mirror.test --docker-username puller --docker-password pass-of-the-puller >/dev/null
  STORE="{s3: {endpoint: '$PRIVATE_SITE', proxy: '$PROXY_URL', caSecret: {name: private-ca}, bucket: backups, credentialsSecret: {name: s3}}}"
  sed "s/^  default: true/&\n  namespaces: [$NAMESPACE]/" "$REPO/examples/platform/class.yaml" >"$WORK/class.yaml"
  kubectl apply -f "$WORK/class.yaml" >/dev/null
  patch controlplaneclass/standard "spec: {defaults: {pods: {hostAssignsIDs: true}, backup: {store: $STORE, keySecret: {name: age}},
    addons: {sites: {enabled: true}, imagePullSecret: {name: mirror}}, images: {'registry.k8s.io/kube-scheduler:v$KUBE_VERSION': '$DIGEST'}}}"
  kubectl --namespace "$NAMESPACE" get pods --watch -o json >"$WORK/pods.json" &

  one_field
  locks
  class_edit
  gitops
  protection
}

one_field() {
  step "one field is ready, and backs up over TLS through a proxy"
  example_file control-plane.yaml >"$WORK/demo.yaml"
  host apply -f "$WORK/demo.yaml" >/dev/null
  await_up_to_date demo
  eventually prints 'BackedUp: *' condition BackedUp controlplane/demo
  expect_use_of_proxy
  step "a copy comes from the store alone"
  control_plane copy "version: $KUBE_VERSION, restoreFrom: {clone: true, existing: {store: $STORE, keySecret: {name: age}, path: $NAMESPACE/demo}}"
  await_ready controlplane/copy
  quietly matryoshka delete copy --purge --yes

  step "every pod had the class's settings, and the images are those that are listed"
  expect 'backup etcd kubeapiserver kubecontrollermanager kubescheduler rebuild sites' of_all_pods '.metadata.labels["matryoshka.onmetal.de/app"] | split("-")[0]'
  expect "$ASSIGNED_ID/control-planes/control-planes/mirror" \
    of_all_pods '.spec | "\(.securityContext.runAsUser)/\(.nodeSelector.pool)/\(.priorityClassName)/\(.imagePullSecrets[0].name)"'
  expect "*kube-scheduler:v$KUBE_VERSION@$DIGEST*" of_all_pods '.spec.containers[].image'
  within demo -n kube-system get deployments,daemonsets -o json | jq '.items[].spec.template' >>"$WORK/inside.json"
  diff <(listed | cut -d' ' -f2 | sort) <({
    jq -r '.spec | .containers[], .initContainers[]? | .image | split("@")[0]' "$WORK"/{pods,inside}.json
    within demo -n kube-system get configmap kubeadm-config -o 'jsonpath={.data.ClusterConfiguration}' | kubeadm config images list --config /dev/stdin | grep /pause:
  } | sort -u)
  expect matryoshka-registry jq -rs 'map(.spec.imagePullSecrets[0].name) | unique[]' "$WORK/inside.json"
  expect "$(field secret/mirror .data)" within demo -n kube-system get secret matryoshka-registry -o 'jsonpath={.data}'
}

locks() {
  step "a locked field has no effect, and names the class"
  local before
  before=$(revision demo)
  patch controlplane/demo 'spec: {pods: {priorityClassName: system-node-critical}, apiServer: {image: other}, backup: {keep: 3}}'
  eventually prints 'NoEffect: spec.pods: ControlPlaneClass "standard" locks it; spec.apiServer.image: ControlPlaneClass "standard" locks it' \
    condition FieldsIgnored controlplane/demo
  await_up_to_date demo
  expect "$before" revision demo
  expect '*pods.priorityClassName*control-planes (locked)*' matryoshka status demo
  patch controlplane/demo 'spec: {pods: null, apiServer: null, backup: null}'
}

class_edit() {
  step "an edit of the class restarts the only member, but not with a flag that it would refuse"
  local member
  note demo kept
  member=$(field pod/demo-etcd-0 .metadata.uid)
  patch controlplaneclass/standard 'spec: {defaults: {etcd: {managed: {extraArgs: [--no-such-flag]}}}}'
  eventually prints 'UpdateFailed: *a test pod with the new spec fails: *exit code 2*no-such-flag*' condition PlatformCurrent controlplane/demo
  expect "$member" field pod/demo-etcd-0 .metadata.uid
  patch controlplaneclass/standard 'spec: {defaults: {etcd: {managed: {extraArgs: [--log-level=warn]}}}}'
  eventually prints '*--log-level=warn*' field pod/demo-etcd-0 '.spec.containers[0].command'
  eventually prints 'PlatformCurrent: *' condition PlatformCurrent controlplane/demo
  eventually prints kept notes demo
}

argo_health() {
  host get "$1" -o json | jq "${2:-.}" >"$WORK/judged.yaml"
  "$TOOLS/gitops/bin/argocd" admin settings resource-overrides health "$WORK/judged.yaml" --argocd-cm-path "$REPO/examples/gitops/argocd-cm.yaml" 2>&1 |
    sed -n 's/^STATUS: //p'
}

# The host's API server evaluates Flux's expressions, and gives those that hold as a refusal.
flux_health() { { ! host annotate controlplane demo judged=true --dry-run=server; } 2>&1 | sed -n 's/.*holds: //p'; }

gitops() {
  step "Argo CD and Flux's expressions judge its health"
  local expression
  expression=$(sed -n "s/^ *\(failed\|current\): \(.*\)/([object.status].exists(status, \2) ? '\1' : '') + /p" "$REPO/examples/gitops/flux.yaml" | tr -d '\n')
  kubectl apply -f - >/dev/null <<END
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {name: strict-host}
spec:
  matchConstraints: {resourceRules: [{apiGroups: [matryoshka.onmetal.de], apiVersions: ["*"], operations: [UPDATE], resources: [controlplanes]}]}
  validations: [{expression: "!request.dryRun || !object.metadata.?annotations.judged.hasValue()", messageExpression: "'holds: ' + $expression '.'"}]
---
{apiVersion: admissionregistration.k8s.io/v1, kind: ValidatingAdmissionPolicyBinding, metadata: {name: strict-host}, spec: {policyName: strict-host, validationActions: [Deny]}}
END
  await_up_to_date demo
  eventually prints current. flux_health
  eventually prints Healthy argo_health controlplane/demo
  expect Healthy argo_health controlplaneclass/standard
  expect Progressing argo_health controlplane/demo 'del(.status)'
  patch controlplane/demo 'spec: {pki: {leafDuration: 1m}}'
  eventually prints Degraded argo_health controlplane/demo
  expect failed. flux_health
  patch controlplane/demo 'spec: {pki: null, suspend: true}'
  eventually prints Suspended argo_health controlplane/demo
  patch controlplane/demo 'spec: {suspend: null}'
  await_up_to_date demo

  step "the same manifests show no drift"
  host diff -f "$WORK/demo.yaml"
  host apply --server-side -f "$WORK/demo.yaml" >/dev/null
  host diff --server-side -f "$WORK/demo.yaml"
  kubectl diff -f "$WORK/class.yaml"
  helm get values matryoshka --namespace matryoshka-system -o json | helm template matryoshka "$CHART" --namespace matryoshka-system -f - |
    kubectl diff --server-side -f -
}

protection() {
  step "a protected control plane can't be deleted, nor can its namespace"
  host annotate controlplane demo matryoshka.onmetal.de/protected=true >/dev/null
  eventually fails_with '*ControlPlane demo is protected*' kubectl delete namespace "$NAMESPACE" --dry-run=server
  expect_failure '*ControlPlane demo is protected*' matryoshka delete demo --purge --yes
  await_up_to_date demo
}
