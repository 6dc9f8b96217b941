# shellcheck shell=bash
# The real binaries of each supported version run with the flags of every typed field, and as a ControlPlane with its defaults.

VERSIONS=$(for minor in $MINORS; do kubernetes_patch "$minor"; done)

prepare() {
  local version
  for version in $VERSIONS; do load_control_plane_images "$version"; done
}

# shellcheck disable=SC2016 # jq expands it
EVERY_FIELD='
def spec($kind; change): (.items[] | select(.kind == $kind).spec) |= change;
def delegated($name): {kubeconfigSecret: {$name}} as $secret | {authentication: $secret, authorization: $secret};
spec("KubeAPIServer"; . * {
  port: 6443, advertiseAddress: "192.0.2.1", allowPrivileged: true, etcd: {prefix: "/\(.version)"},
  featureGates: {AllAlpha: false}, runtimeConfig: {"api/alpha": false},
  authentication: {bootstrapToken: true, tokenSecret: {name: "files"}, configuration: {jwt: []}},
  kubeletClient: {keySecret: {name: "demo-admin"}, certificateAuthoritySecret: {name: "demo-admin"}},
  aggregation: {keySecret: {name: "demo-etcd-client"}, certificateAuthoritySecret: {name: "demo-etcd-client"},
    allowedNames: ["demo-etcd-client"]},
  encryption: {configurationSecret: {name: "files"}},
  audit: {policy: {rules: [{level: "Metadata", users: ["holder"]}]}}})
| spec("KubeControllerManager"; . * delegated("demo-controller-manager-kubeconfig") * {featureGates: {AllAlpha: false}})
| spec("KubeScheduler"; . * delegated("demo-scheduler-kubeconfig") * {featureGates: {AllAlpha: false}})'

scenario() {
  local version
  install_chart
  restricted_namespace "$NAMESPACE"
  host create secret generic files --from-literal token.csv=a-token,holder,1,system:masters --from-literal encryption.yaml="
apiVersion: apiserver.config.k8s.io/v1
kind: EncryptionConfiguration
resources: [{resources: [secrets], providers: [{secretbox: {keys: [{name: a, secret: $(openssl rand -base64 32)}]}}]}]" \
    >/dev/null

  for version in $VERSIONS; do
    step "$version, on etcd $(etcd_for "$version")"
    example "$version" | jq "$EVERY_FIELD" | host apply -f - >/dev/null
    await_control_plane
    expect "*v$version*" tenant get --raw /version
    expect_working_controllers web
    expect 401 answer /version
    expect 200 answer /version --header 'Authorization: Bearer a-token'
    eventually prints '*"username":"holder"*' host logs deployment/demo -c kube-apiserver
    expect 0 pods kubeapiserver-demo '.status.containerStatuses[].restartCount'
    host delete kubeapiservers,kubecontrollermanagers,kubeschedulers,deployments,statefulsets --all --cascade=foreground >/dev/null

    control_plane whole "version: $version, deletionPolicy: Delete"
    await_up_to_date whole
    expect "v$(etcd_for "$version")" field etcd/whole-etcd .status.version
    expect "$(core_dns_image "$version")" within whole -n kube-system get deployment coredns -o 'jsonpath={..image}'
    host delete controlplane whole --cascade=foreground >/dev/null
  done
}
