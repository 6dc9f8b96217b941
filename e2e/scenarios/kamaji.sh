# shellcheck shell=bash
# The real Kamaji makes a tenant with a worker. By the manual's steps it is imported, given back, imported again and moved
# to our etcd. Kamaji and its etcd are then removed.

. "$REPO/e2e/counterparts.sh"
. "$REPO/e2e/workers.sh"
# shellcheck disable=SC2034 # run.sh reads it
REMOVES_CLUSTER=1
# The kubelet configuration that Kamaji publishes is that of this minor.
VERSION=$(kubernetes_patch 1.36)
export WORKER_VERSION=$VERSION
KAMAJI_IMAGE=docker.io/clastix/kamaji:local

prepare() {
  needs_counterpart kamaji
  [[ $VERSION ]] || skip "it needs Kubernetes 1.36, which isn't packaged"
  "$REPO/scripts/tools.sh" worker "kubernetes-$VERSION"
  load_control_plane_images "$VERSION"
  load_images "$CURL_IMAGE"
}

clean_up() {
  in_sandbox worker_down
  release_from_kamaji 2>/dev/null || true
}

# With the kubeconfig that Kamaji wrote.
tenant() { outside kamaji --request-timeout 20s "$@"; }

release_from_kamaji() { host patch tenantcontrolplane/shop secret/shop-datastore-config --type merge -p '{"metadata": {"finalizers": null}}' >/dev/null; }

# Kamaji's etcd runs on the node, with TLS and authentication.
start_old_etcd() {
  local url=https://$NODE_IP:3379 name
  mkdir "$WORK/etcd" && cd "$WORK/etcd" || exit
  for name in ca root; do openssl genrsa -traditional -out $name.key 2048; done
  openssl req -x509 -key ca.key -subj /CN=etcd-ca -out ca.crt
  quietly openssl req -x509 -key root.key -subj /CN=root -CA ca.crt -CAkey ca.key -addext "subjectAltName=IP:$NODE_IP" -addext basicConstraints=CA:FALSE -out root.crt
  "$ETCD_PROGRAMS/etcd" --listen-client-urls "$url" --advertise-client-urls "$url" --listen-peer-urls http://127.0.0.1:3380 \
    --cert-file root.crt --key-file root.key --client-cert-auth --trusted-ca-file ca.crt >log 2>&1 &
  OLD_ETCD=$!
  local etcdctl=("$ETCD_PROGRAMS/etcdctl" --endpoints "$url" --cacert ca.crt --cert root.crt --key root.key)
  eventually "${etcdctl[@]}" user add root --no-password
  quietly "${etcdctl[@]}" auth enable
  kubectl --namespace kamaji-system create secret generic etcd --from-file={ca,root}.{crt,key} >/dev/null
  cd "$REPO" || exit
}

install_kamaji() {
  in_sandbox provide_images $KAMAJI_IMAGE
  declare_cert_manager
  quietly helm install kamaji "$MATRYOSHKA_COUNTERPARTS/kamaji/chart" --namespace kamaji-system --create-namespace \
    --set image.tag=local,image.pullPolicy=IfNotPresent,telemetry.disabled=true,kamaji-etcd.deploy=false,resources=null,defaultDatastoreName=
  issue_webhook_certificates
  start_old_etcd
  # Kamaji always pulls the API server's image, and the sandbox has no registry.
  kubectl apply -f - >/dev/null <<END
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingAdmissionPolicy
metadata: {name: local-images}
spec:
  matchConstraints: {resourceRules: [{apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods]}]}
  reinvocationPolicy: Never
  mutations:
  - patchType: ApplyConfiguration
    applyConfiguration:
      expression: 'Object{spec: Object.spec{containers: object.spec.containers.map(c, Object.spec.containers{name: c.name, imagePullPolicy: "IfNotPresent"})}}'
---
{apiVersion: admissionregistration.k8s.io/v1, kind: MutatingAdmissionPolicyBinding, metadata: {name: local-images}, spec: {policyName: local-images}}
END
  jq -n --arg address "$NODE_IP:3379" '
    def pair($name): {certificate: "crt", privateKey: "key"} | map_values({secretReference: {name: "etcd", namespace: "kamaji-system", keyPath: "\($name).\(.)"}});
    {apiVersion: "kamaji.clastix.io/v1alpha1", kind: "DataStore", metadata: {name: "default"},
      spec: {driver: "etcd", endpoints: [$address], tlsConfig: {certificateAuthority: pair("ca"), clientCertificate: pair("root")}}}' >"$WORK/datastore.json"
  eventually kubectl apply -f "$WORK/datastore.json"
}

create_tenant() {
  cat >"$WORK/tenant.yaml" <<END
apiVersion: kamaji.clastix.io/v1alpha1
kind: TenantControlPlane
metadata: {name: shop}
spec:
  dataStore: default
  controlPlane: {deployment: {replicas: 2}, service: {serviceType: NodePort}}
  kubernetes: {version: v$VERSION, kubelet: {cgroupfs: systemd}}
  networkProfile: {address: $NODE_IP, port: 30443, serviceCidr: 10.120.0.0/16, podCidr: 10.245.0.0/16, dnsServiceIPs: [10.120.0.10]}
END
  eventually host apply -f "$WORK/tenant.yaml"
  eventually prints Ready field tenantcontrolplane/shop .status.kubernetesResources.version.status
  secret_file shop-admin-kubeconfig admin.conf >"$WORK/kamaji.conf"
  start_worker "$CURL_IMAGE"
  eventually prints 'kubeadm join *' "$TOOLS/kubernetes-$VERSION/bin/kubeadm" --kubeconfig "$WORK/kamaji.conf" token create --print-join-command
  quietly worker sh -c "$("$TOOLS/kubernetes-$VERSION/bin/kubeadm" --kubeconfig "$WORK/kamaji.conf" token create --print-join-command) $KUBEADM_EXCEPTIONS"
  tenant create secret generic before --from-literal text=kept >/dev/null
}

# The scheduler, the controller manager and the node all do their part.
expect_a_job_to_run() {
  tenant create job "$1" --image "$CURL_IMAGE" -- true >/dev/null
  eventually tenant wait --for condition=Complete "job/$1" --timeout 15s
  expect kept tenant get secret before -o 'go-template={{.data.text | base64decode}}'
}

# A client that writes through Kamaji's node port five times a second, on a new connection each time.
start_client() {
  local key
  for key in certificate-authority client-certificate client-key; do sed -n "s/.*$key-data: //p" "$WORK/kamaji.conf" | base64 -d >"$WORK/$key"; done
  curl --silent --no-buffer --rate 5/s --max-time 20 --http1.1 --header 'Connection: close' --cacert "$WORK/certificate-authority" \
    --cert "$WORK/client-certificate" --key "$WORK/client-key" --json '{"metadata": {"generateName": "written-"}}' \
    --write-out '%{stderr}%{http_code} %{errormsg}\n' "https://$NODE_IP:30443/api/v1/namespaces/default/configmaps?fieldManager=w[1-100000]" \
    >/dev/null 2>"$WORK/answers" &
  CLIENT=$!
  eventually has_answers 10
}

has_answers() { (($(wc -l <"$WORK/answers") >= $1)); }

expect_no_failed_request() {
  eventually has_answers $(($(wc -l <"$WORK/answers") + 10))
  kill "$CLIENT"
  wait "$CLIENT" || true
  expect '' matching -v '^201' "$WORK/answers"
  step "  all $(grep -c . "$WORK/answers") requests succeeded"
}

await_no_kamaji_pod() { eventually prints '' host get pods -l kamaji.clastix.io/name=shop -o name; }

import() {
  host get tenantcontrolplane/shop -o yaml >"$WORK/shop.yaml"
  host get datastores,secrets -o yaml | matryoshka convert -f "$WORK/shop.yaml" -f - >"$WORK/hosted.yaml" 2>"$WORK/convert.log"
  host annotate tenantcontrolplane shop kamaji.clastix.io/paused=true >/dev/null
  host apply -f "$WORK/hosted.yaml" >/dev/null
  host wait --for condition=Ready controlplane/shop-hosted --timeout "${PATIENCE}s" >/dev/null
  host scale deployment shop --replicas 0 >/dev/null
  await_no_kamaji_pod
}

give_back() {
  host scale deployment shop --replicas 2 >/dev/null
  host rollout status deployment shop --timeout "${PATIENCE}s" >/dev/null
  patch controlplane/shop-hosted 'spec: {suspend: true}'
  host annotate tenantcontrolplane shop kamaji.clastix.io/paused- >/dev/null
  eventually prints shop field service/shop '.spec.selector.kamaji\.clastix\.io/name'
  matryoshka delete shop-hosted --purge --yes >/dev/null
  host delete secret shop-hosted-import shop-hosted-datastore --ignore-not-found >/dev/null
  tenant --namespace kube-system delete daemonset matryoshka-agent --ignore-not-found >/dev/null
}

scenario() {
  install_chart
  kubectl create namespace "$NAMESPACE" >/dev/null
  install_kamaji
  step "Kamaji makes a tenant with a worker"
  create_tenant
  expect_a_job_to_run kamaji
  local kubelet
  kubelet=$(worker pgrep -x kubelet)

  step "it is imported"
  start_client
  import
  expect_no_failed_request
  expect_a_job_to_run imported

  step "it is given back"
  start_client
  give_back
  eventually prints '' host get pods -l matryoshka.onmetal.de/app -o name
  expect_no_failed_request
  expect_a_job_to_run returned

  step "it is imported again, and its data moves only once the import has ended"
  import
  patch controlplane/shop-hosted 'spec: {etcd: {external: null, managed: {}}}'
  eventually prints 'InvalidSpec: spec.import: the old API servers*' readiness controlplane/shop-hosted
  tenant get configmaps -o name >"$WORK/before"
  patch controlplane/shop-hosted 'spec: {import: null}'
  host delete secret shop-hosted-import >/dev/null
  eventually prints "Moved to the control plane's own etcd*" field controlplane/shop-hosted .status.lastRequest.message
  await_up_to_date shop-hosted

  step "Kamaji and its etcd are removed, and the tenant serves on"
  release_from_kamaji
  host delete tenantcontrolplane shop >/dev/null
  helm uninstall kamaji --namespace kamaji-system --wait >/dev/null
  kill "$OLD_ETCD"
  host delete secret shop-hosted-datastore >/dev/null
  expect_a_job_to_run moved
  diff "$WORK/before" <(tenant get configmaps -o name)
  expect "$kubelet" worker pgrep -x kubelet
  quietly matryoshka backup shop-hosted
  await_up_to_date shop-hosted
}
