# shellcheck shell=bash
# What the scenarios of backups share.

S3_URL=http://10.250.0.1:8333
# Outside the cluster's directory, so that it outlives the cluster.
S3_HOME=$MATRYOSHKA_CACHE/clusters/$CLUSTER.s3
# shellcheck disable=SC2034 # for the scenarios
S3_STORE="store: {s3: {endpoint: '$S3_URL', bucket: backups, prefix: all/of/them, credentialsSecret: {name: s3}}}, keySecret: {name: age}"
# For a scenario that counts backups, or reaches into their files.
# shellcheck disable=SC2034
MANUAL_ON_VOLUME="backup: {enabled: false, store: {volume: {}}}"
# shellcheck disable=SC2034
NODE_PORT="expose: {type: NodePort, host: 10.250.0.1, nodePort: 30443}"

prepare_backups() {
  needs_node "it reaches into the node's volumes and network"
  "$REPO/scripts/tools.sh" s3
  load_control_plane_images "$KUBE_VERSION"
  load_images "$CURL_IMAGE"
  as_root rm -rf "$S3_HOME"
  mkdir -p "$S3_HOME/data"
  age-keygen -o "$S3_HOME/key" 2>/dev/null
}

# s3 PATH [CURL_ARGUMENT...]
s3() {
  curl --silent --show-error --fail --aws-sigv4 aws:amz:us-east-1:s3 --user tester:secret-of-tester \
    --header 'x-amz-content-sha256: UNSIGNED-PAYLOAD' "${@:2}" "$S3_URL/$1"
}

# start_s3 [WEED_ARGUMENT...]
# shellcheck disable=SC2120 # one scenario gives arguments
start_s3() {
  echo '{"identities": [{"name": "tester", "credentials": [{"accessKey": "tester", "secretKey": "secret-of-tester"}],
    "actions": ["Admin", "Read", "List", "Write"]}]}' >"$S3_HOME/users.json"
  (cd "$S3_HOME" && exec "$TOOLS/s3/bin/weed" server -dir data -ip "$NODE_IP" -s3 -s3.config users.json -volume.port 8340 \
    -master.volumeSizeLimitMB 1024 -volume.max 100 -volume.preStopSeconds 0 "$@" >>log 2>&1) &
  S3_PROCESS=$!
  eventually s3 ''
  s3 backups --head >/dev/null 2>&1 || s3 backups --request PUT
  eventually s3 backups/probe --upload-file "$S3_HOME/users.json"
}

stop_s3() {
  kill "$S3_PROCESS"
  wait "$S3_PROCESS" || true
}

# The Secrets `s3` and `age`, as people really save them.
give_secrets() {
  host create secret generic s3 --from-literal AWS_ACCESS_KEY_ID=tester --from-literal AWS_SECRET_ACCESS_KEY=$'secret-of-tester\n' >/dev/null
  sed 's/$/\r/' "$S3_HOME/key" | host create secret generic age --from-file key=/dev/stdin >/dev/null
}

# admin CONTROL_PLANE CURL_ARGUMENT...: curl with its admin's certificate.
admin() {
  local file
  for file in ca.crt tls.crt tls.key; do [[ -s $WORK/$1-$file ]] || secret_file "$1-admin" $file >"$WORK/$1-$file"; done
  curl --silent --show-error --cacert "$WORK/$1-ca.crt" --cert "$WORK/$1-tls.crt" --key "$WORK/$1-tls.key" "${@:2}"
}

# fill CONTROL_PLANE COUNT BYTES: ConfigMaps in `default`, through the node port. Half of each is random.
fill() {
  local batch size=$(($3 > 100000 ? 1 : $2))
  for ((batch = 0; batch < $2; batch += size)); do
    { head -c $(($3 * 3 / 8)) /dev/urandom | base64 -w0; head -c $(($3 / 2)) /dev/zero | tr '\0' x; } |
      jq -R '{metadata: {generateName: "filler-", labels: {filler: "true"}}, data: {text: .}}' >"$WORK/filler.json"
    admin "$1" --fail --parallel --parallel-max 8 --no-progress-meter --json "@$WORK/filler.json" \
      "https://$NODE_IP:30443/api/v1/namespaces/default/configmaps?fieldManager=w[1-$size]" >/dev/null
  done
}

# notes CONTROL_PLANE: the ConfigMaps that `note` made.
notes() { within "$1" get configmaps -l note -o 'jsonpath={.items[*].metadata.name}'; }

# note CONTROL_PLANE NAME
note() { within "$1" create -f - <<<"{apiVersion: v1, kind: ConfigMap, metadata: {name: $2, labels: {note: 'true'}}}" >/dev/null; }

root_keys() {
  local root
  for root in ca proxy sa etcd; do secret_file "$1-$root" tls.key; done | sha256sum
}

# volume_of CLAIM: its directory on the node.
# shellcheck disable=SC2153 # run.sh sets it
volume_of() { kubectl get "pv/$(field "pvc/$1" .spec.volumeName)" -o "jsonpath=$NODE_ROOT{.spec.local.path}{.spec.hostPath.path}"; }

# lose_volumes MEMBER...: they all halt first, or one that stops gracefully would hold the quorum while another is replaced.
lose_volumes() {
  local member
  for member; do signal_container STOP "$NAMESPACE" "pod/$member"; done
  host delete "${@/#/pvc/data-}" "${@/#/pod/}" --now --wait=false >/dev/null
}

# backup NAME CONTROL_PLANE
backup() {
  host create -f - >/dev/null <<<"{apiVersion: matryoshka.onmetal.de/v1alpha1, kind: Backup, metadata: {name: $1}, spec: {controlPlane: $2}}"
}
