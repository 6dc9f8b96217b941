# shellcheck shell=bash
# When a pod can't start, the resource says why, and the old pods go on serving.

prepare() {
  load_control_plane_images "$KUBE_VERSION"
  load_images "$CURL_IMAGE"
}

# breaks OBJECT SPEC PATTERN: the change gives this condition.
breaks() {
  step "${3%%:*}"
  patch "$1" "spec: {image: null, extraArgs: null, featureGates: null, overlay: null}"
  patch "$1" "spec: {$2}"
  eventually prints "$3" readiness "$1"
}

scenario() {
  local server=kubeapiserver/demo scheduler=kubescheduler/demo-scheduler
  install_chart
  restricted_namespace "$NAMESPACE"
  example | host apply -f - >/dev/null
  await_control_plane
  start_polling

  breaks $server 'extraArgs: [--insecure-port=0]' 'Crashing: *unknown flag: --insecure-port*'
  breaks $server 'featureGates: {TTLAfterFinished: true}' 'Crashing: *unrecognized feature gate: TTLAfterFinished*'
  breaks $server 'image: "absent:1", overlay: {spec: {apiServerContainer: {imagePullPolicy: Never}}}' \
    "ImagePullFailed: *can't pull absent:1*"
  breaks $server 'overlay: {spec: {nodeSelector: {no-such: node}}}' 'PodStarting: *waits for a node: *node affinity/selector*'
  breaks $server "image: 'quay.io/coreos/etcd:v$ETCD_VERSION'" 'ContainerCannotStart: *no such file*'
  expect 1 field $server .status.availableReplicas
  expect_no_failed_poll
  patch $server 'spec: {image: null}'
  await_ready $server

  breaks $scheduler 'extraArgs: ["--master=https://127.0.0.1:1"]' 'PodStarting: *is not ready: * probe failed*'

  step "the user and fsGroup can be left to the host"
  breaks $scheduler 'overlay: {spec: {securityContext: {runAsNonRoot: true, seccompProfile: {type: RuntimeDefault}},
    schedulerContainer: {securityContext: {runAsUser: 1000700000, allowPrivilegeEscalation: false,
    readOnlyRootFilesystem: true, capabilities: {drop: [ALL]}}}}}' 'Ready: *'
  expect '' field deployment/demo-scheduler .spec.template.spec.securityContext.fsGroup
  expect_working_controllers web
}
