# shellcheck shell=bash
# The example, under restricted Pod Security: it works, takes an overlay, scales and renews.

prepare() {
  load_control_plane_images "$KUBE_VERSION"
  load_images "$CURL_IMAGE"
}

scenario() {
  install_chart
  restricted_namespace "$NAMESPACE"
  step "the example becomes a working control plane"
  example | host apply -f - >/dev/null
  await_control_plane
  expect_working_controllers web

  step "kubectl verifies the server, and anonymous requests reach only the health paths"
  expect_failure '*certificate is valid for*' tenant --tls-server-name other.example get namespaces
  expect 200 answer /readyz
  expect 401 answer /version
  expect false pods kubeapiserver-demo '.spec.volumes | any(.name | startswith("kube-api-access"))'

  overlay
  scaling
  renewal
  roles
}

overlay() {
  step "an overlay's sidecar, volume and environment arrive"
  host create configmap greeting --from-literal text=hello >/dev/null
  # shellcheck disable=SC2016 # the kubelet expands it
  patch kubescheduler/demo-scheduler '
spec:
  extraArgs: ["--v=$(LEVEL)"]
  overlay:
    spec:
      additionalVolumes: [{name: greeting, configMap: {name: greeting}}]
      schedulerContainer:
        additionalEnv: [{name: LEVEL, value: "3"}]
      additionalContainers:
      - name: sidecar
        image: docker.io/curlimages/curl:8.11.1
        command: [sh, -c, "trap exit TERM; cat /greeting/text; echo; sleep 3600 & wait"]
        volumeMounts: [{name: greeting, mountPath: /greeting}]
        securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}'
  await_ready kubescheduler/demo-scheduler
  eventually prints hello host logs deployment/demo-scheduler -c sidecar
  eventually prints '*FLAG: --v="3"*' host logs deployment/demo-scheduler -c kube-scheduler
}

scaling() {
  step "kubectl scale adds and removes an API server"
  start_polling
  host scale kubeapiserver demo --replicas 2 >/dev/null
  eventually prints 'Ready: 2 of 2*' readiness kubeapiserver/demo
  expect 2 field kubeapiserver/demo .status.readyReplicas
  host scale kubeapiserver demo --replicas 1 >/dev/null
  eventually prints 1 count_api_servers
}

count_api_servers() { host get pods -l matryoshka.onmetal.de/app=kubeapiserver-demo -o json | jq '.items | length'; }

served_serial() { openssl s_client -connect "127.0.0.1:$TENANT_PORT" </dev/null 2>/dev/null | openssl x509 -noout -serial; }

issued_serial() { secret_file demo-apiserver tls.crt | openssl x509 -noout -serial; }

was_renewed() { [[ $(issued_serial) != "$1" ]]; }

renewal() {
  step "a renewed serving certificate rolls the API server once, and nothing else"
  local first authority age old_pod
  first=$(issued_serial) authority=$(secret_file demo-ca tls.crt) old_pod=$(pods kubeapiserver-demo .metadata.name)
  expect "$first" served_serial
  # Only the clock makes it due, 5 s from now. The default is put back before the next one is.
  age=$(host get kubecertificate demo-apiserver -o json | jq 'now - (.status.notAfter | fromdate) + 8760 * 3600 | floor')
  patch kubecertificate/demo-apiserver "spec: {renewBefore: $((8760 * 3600 - age - 5))s}"
  eventually was_renewed "$first"
  patch kubecertificate/demo-apiserver 'spec: {renewBefore: null}'
  expect '*because it was due for renewal*' host events --for kubecertificate/demo-apiserver

  eventually fails_with '*NotFound*' host get pod "$old_pod"
  await_ready kubeapiserver/demo
  expect "$(issued_serial)" served_serial
  expect "$authority" secret_file demo-ca tls.crt
  expect_no_failed_poll
  expect 2 revision demo
  expect 1 revision demo-controller-manager
  expect 2 revision demo-scheduler
  expect 0 pods kubeapiserver-demo '.status.containerStatuses[].restartCount'
}

roles() {
  step "admin, edit and view reach our kinds, in their namespace alone"
  local role
  for role in admin edit view; do host create rolebinding "$role" --clusterrole "$role" --user "$role" >/dev/null; done
  eventually prints yes host auth can-i create kubeapiservers --as admin
  eventually prints yes host auth can-i patch kubeschedulers --subresource scale --as edit
  eventually prints yes host auth can-i list kubecertificates --as view
  expect_failure no host auth can-i create kubeconfigs --as view
  expect_failure no host auth can-i update kubeconfigs --subresource status --as admin
  expect_failure no kubectl --namespace default auth can-i list kubeconfigs --as admin
}
