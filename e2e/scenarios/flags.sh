# shellcheck shell=bash
# A tenant's own flags and configuration take effect beside ours, on the real components and with a real worker.

. "$REPO/e2e/oidc.sh"
. "$REPO/e2e/workers.sh"
ISSUER=https://dex.auth.svc:5556
SOCAT_IMAGE=docker.io/alpine/socat:1.8.0.1

prepare() {
  prepare_workers
  load_control_plane_images "$KUBE_VERSION"
}

clean_up() { in_sandbox worker_down; }

tenant() { outside demo "$@"; }

scenario() {
  install_chart
  restricted_namespace "$NAMESPACE"
  resolve_to_node api.shop.test
  make_provider DNS:dex.auth.svc
  control_plane demo "version: $KUBE_VERSION, addons: {$KUBE_PROXY},
    expose: {type: NodePort, host: api.shop.test, nodePort: 30443, extraSANs: [$NODE_IP]},
    controllerManager: {extraArgs: ['--controllers=*,-ttl']},
    scheduler: {configuration: {profiles: [{schedulerName: default-scheduler}, {schedulerName: batch}]}},
    authentication: {jwt: [{claimMappings: {username: {claim: name, prefix: 'dex:'}}, issuer: {url: '$ISSUER', audiences: [kubectl],
      egressSelectorType: cluster, certificateAuthority: $(jq -Rs . "$WORK/provider/tls.crt")}}]}"
  start_worker "$CURL_IMAGE" $SOCAT_IMAGE
  await_up_to_date demo
  secret_file demo-ca tls.crt >"$WORK/ca.crt"

  step "with the tenant's own list of controllers, kubeadm still joins, and the controller that it names is off"
  join_worker demo
  await_system_pods
  expect '' tenant get node worker -o 'jsonpath={.metadata.annotations.node\.alpha\.kubernetes\.io/ttl}'

  step "the discovery document leads to the keys"
  expect '*"jwks_uri":"https://api.shop.test:30443/openid/v1/jwks"*' tenant get --raw /.well-known/openid-configuration

  step "the scheduler has the tenant's profiles"
  tenant run batch --image "$CURL_IMAGE" --restart Never --overrides '{"spec": {"schedulerName": "batch"}}' --command -- true >/dev/null
  eventually prints Succeeded tenant get pod batch -o 'jsonpath={.status.phase}'

  provider_in_the_tenant
  another_issuer
  mounted_configuration
}

provider_in_the_tenant() {
  step "a provider that runs in the tenant is reached through the tunnel"
  tenant create namespace auth >/dev/null
  tenant -n auth create secret generic dex --from-file="$WORK"/provider/{tls.crt,tls.key,keys,.well-known/openid-configuration} >/dev/null
  eventually tenant -n auth get serviceaccount default
  tenant -n auth create -f - >/dev/null <<END
apiVersion: v1
kind: Pod
metadata: {name: dex, labels: {app: dex}}
spec:
  volumes: [{name: dex, secret: {secretName: dex}}]
  containers:
  - name: dex
    image: $SOCAT_IMAGE
    volumeMounts: [{name: dex, mountPath: /dex}]
    command:
    - sh
    - -ec
    - |
      mkdir /tmp/.well-known; cp /dex/keys /tmp; cp /dex/openid-configuration /tmp/.well-known
      httpd -p 8080 -h /tmp
      exec socat OPENSSL-LISTEN:5556,fork,reuseaddr,verify=0,cert=/dex/tls.crt,key=/dex/tls.key TCP:127.0.0.1:8080
END
  tenant -n auth expose pod dex --port 5556 >/dev/null
  eventually prints 'dex:user-1 system:authenticated' bearer '{name: "user-1"}'
}

another_issuer() {
  step "a new issuer signs new tokens, and older tokens still work"
  local old
  old=$(tenant create token default)
  patch controlplane/demo 'spec: {apiServer: {extraArgs: [--service-account-issuer=https://new.test]}}'
  await_up_to_date demo
  eventually prints '*"issuer":"https://new.test"*' tenant get --raw /.well-known/openid-configuration
  expect 'system:serviceaccount:default:default *' as_token "$old"
}

mounted_configuration() {
  step "a mounted configuration that would cut the scheduler off is refused, and the scheduler runs on"
  local pod
  pod=$(pods kubescheduler-demo-scheduler .metadata.uid)
  host create configmap profile --from-literal 'config.yaml={apiVersion: kubescheduler.config.k8s.io/v1, kind: KubeSchedulerConfiguration}' >/dev/null
  patch controlplane/demo 'spec: {scheduler: {configuration: null, extraArgs: [--config=/etc/profile/config.yaml], overlay: {spec: {
    additionalVolumes: [{name: profile, configMap: {name: profile}}],
    schedulerContainer: {additionalVolumeMounts: [{name: profile, mountPath: /etc/profile}]}}}}}'
  eventually prints 'InvalidSpec: scheduler: *clientConnection*' condition UpToDate controlplane/demo
  expect "$pod" pods kubescheduler-demo-scheduler .metadata.uid
}
