# shellcheck shell=bash
# Backups against two S3 servers, SeaweedFS and MinIO, with the settings that real buckets have.

. "$REPO/e2e/backups.sh"
MINIO_URL=https://10.250.0.1:9000
# A tenant's pods resolve no name outside the host cluster, so the servers get Services.
DOMAIN_OF_BUCKETS=buckets.svc.host.test

prepare() {
  needs_sandbox "its S3 servers run on the node"
  prepare_backups
  "$REPO/scripts/tools.sh" minio python
}

clean_up() { platform delete secret s3 minio-ca --ignore-not-found >/dev/null; }

mc() { SSL_CERT_FILE=$WORK/minio/public.crt MC_HOST_m=https://owner:secret-of-owner@${MINIO_URL#*//} "$TOOLS/minio/bin/mc" --config-dir "$WORK/mc" --quiet "$@"; }

# name_bucket BUCKET: makes BUCKET.$DOMAIN_OF_BUCKETS resolve to the node.
name_bucket() {
  host apply -f - >/dev/null <<END
{apiVersion: v1, kind: Service, metadata: {name: $1}, spec: {clusterIP: None}}
---
{apiVersion: discovery.k8s.io/v1, kind: EndpointSlice, metadata: {name: $1, labels: {kubernetes.io/service-name: $1}},
  addressType: IPv4, endpoints: [{addresses: [$NODE_IP]}]}
END
}

# policy ACTION...: the manual's permissions for every backup, and these.
policy() {
  jq -n '{Version: "2012-10-17", Statement: [
    {Effect: "Allow", Action: (["s3:PutObject", "s3:GetObject", "s3:AbortMultipartUpload"] + $ARGS.positional), Resource: ["arn:aws:s3:::*/ours/*"]},
    {Effect: "Allow", Action: ["s3:ListBucket"], Resource: ["arn:aws:s3:::*"]}]}' --args "$@"
}

# MinIO trusts the host cluster's service-account tokens, whose keys a file server publishes.
start_minio() {
  mkdir -p "$WORK"/minio/{data,issuer,CAs}
  openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=minio -addext basicConstraints=CA:FALSE -days 1 \
    -addext "subjectAltName=IP:$NODE_IP,DNS:*.$DOMAIN_OF_BUCKETS" -keyout "$WORK/minio/private.key" -out "$WORK/minio/public.crt" 2>/dev/null
  kubectl get --raw /openid/v1/jwks >"$WORK/minio/issuer/keys"
  kubectl get --raw /.well-known/openid-configuration | jq '.jwks_uri = "http://127.0.0.1:9001/keys"' >"$WORK/minio/issuer/configuration"
  python3 -m http.server --bind 127.0.0.1 --directory "$WORK/minio/issuer" 9001 >/dev/null 2>&1 &
  eventually curl --silent --fail http://127.0.0.1:9001/keys
  MINIO_ROOT_USER=owner MINIO_ROOT_PASSWORD=secret-of-owner MINIO_DOMAIN=$DOMAIN_OF_BUCKETS MINIO_BROWSER=off MINIO_UPDATE=off MINIO_CI_CD=1 \
    MINIO_IDENTITY_OPENID_CONFIG_URL=http://127.0.0.1:9001/configuration MINIO_IDENTITY_OPENID_CLIENT_ID=sts.amazonaws.com \
    MINIO_IDENTITY_OPENID_ROLE_POLICY=readwrite \
    "$TOOLS/minio/bin/minio" server --certs-dir "$WORK/minio" --address :9000 "$WORK/minio/data" >"$WORK/minio/log" 2>&1 &
  eventually mc mb --with-lock m/locked
  mc retention set --default compliance 1d m/locked >/dev/null
  host create secret generic minio-ca --from-file "ca.crt=$WORK/minio/public.crt" >/dev/null
}

# set_key KUBECTL ID SECRET [SESSION_TOKEN]: the Secret `s3`.
set_key() {
  "$1" create secret generic s3 --from-literal "AWS_ACCESS_KEY_ID=$2" --from-literal "AWS_SECRET_ACCESS_KEY=$3" \
    ${4:+--from-literal "AWS_SESSION_TOKEN=$4"} --dry-run=client -o yaml | quietly "$1" apply -f -
}

# set_temporary_key KUBECTL: one of MinIO's user `keeper`.
set_temporary_key() {
  local answer field parts=()
  answer=$(curl --silent --show-error --fail --cacert "$WORK/minio/public.crt" --aws-sigv4 aws:amz:us-east-1:sts --user keeper:secret-of-keeper \
    --data 'Action=AssumeRole&Version=2011-06-15' "$MINIO_URL/")
  for field in AccessKeyId SecretAccessKey SessionToken; do parts+=("$(sed -n "s|.*<$field>\(.*\)</$field>.*|\1|p" <<<"$answer")"); done
  set_key "$1" "${parts[@]}"
}

# use_bucket FIELDS
use_bucket() {
  control_plane demo "version: $KUBE_VERSION, $NODE_PORT,
    backup: {enabled: false, keySecret: {name: age}, store: {s3: {prefix: ours, credentialsSecret: {name: s3}, $1}}}"
  await_up_to_date demo
}

# round_trip NAME: a backup in several parts restores.
round_trip() {
  note demo "$1"
  quietly matryoshka backup demo --name "$1"
  within demo delete configmap "$1" >/dev/null
  quietly matryoshka restore demo --backup "$1" --yes --no-save
  within demo delete configmap "$1" >/dev/null
}

# erase BACKUP
erase() {
  patch "backup/$1" 'spec: {deletionPolicy: Delete}'
  eventually prints '*backup-files*' field "backup/$1" .metadata.finalizers
  host delete "backup/$1" --timeout "${PATIENCE}s" >/dev/null
}

scenario() {
  install_chart --set backupStore.enabled=false
  restricted_namespace "$NAMESPACE"
  give_secrets
  name_bucket locked
  control_plane demo "version: $KUBE_VERSION, $NODE_PORT, backup: {enabled: false}"
  await_up_to_date demo
  fill demo 20 900000
  seaweed
  minio
  platform_store
}

seaweed() {
  step "SeaweedFS: a locked bucket at a virtual-host address, with checksums"
  start_s3 -s3.domainName "$DOMAIN_OF_BUCKETS"
  s3 locked --request PUT --header 'x-amz-bucket-object-lock-enabled: true'
  s3 'locked?object-lock=' --request PUT --data '<ObjectLockConfiguration><ObjectLockEnabled>Enabled</ObjectLockEnabled>
    <Rule><DefaultRetention><Mode>COMPLIANCE</Mode><Days>1</Days></DefaultRetention></Rule></ObjectLockConfiguration>'
  use_bucket "bucket: locked, endpoint: 'http://$DOMAIN_OF_BUCKETS:${S3_URL##*:}', virtualHosted: true, checksums: true"
  round_trip seaweed
  expect "*<Key>ours/$NAMESPACE/demo/*/index.json</Key>*" s3 locked
  erase seaweed
  expect '' matching -o index.json <(s3 locked)
  stop_s3
}

minio() {
  local bucket="bucket: locked, endpoint: 'https://$DOMAIN_OF_BUCKETS:${MINIO_URL##*:}', virtualHosted: true, checksums: true, caSecret: {name: minio-ca}" user
  start_minio
  mc admin policy create m writer <(policy) >/dev/null
  mc admin policy create m keeper <(policy s3:DeleteObject) >/dev/null
  for user in writer keeper; do
    mc admin user add m $user secret-of-$user >/dev/null
    mc admin policy attach m $user --user $user >/dev/null
  done

  step "MinIO: the same, with a key that has the least permissions and may not delete"
  set_key host writer secret-of-writer
  use_bucket "$bucket"
  round_trip minio

  step "a temporary key that may delete erases a backup, whose locked versions stay"
  set_temporary_key host
  quietly matryoshka backup demo --name temporary
  erase minio
  erase temporary
  expect '' mc ls --recursive m/locked
  expect '*snapshot.zst.age*' mc ls --recursive --versions m/locked
}

platform_store() {
  local values=(--set "backupStore.s3.bucket=locked,backupStore.s3.prefix=ours,backupStore.s3.endpoint=$MINIO_URL"
    --set "backupStore.s3.checksums=true,backupStore.s3.caSecret.name=minio-ca") role
  step "the platform's store notices a new key without a restart"
  platform create secret generic minio-ca --from-file "ca.crt=$WORK/minio/public.crt" >/dev/null
  set_key platform keeper expired-secret
  install_chart "${values[@]}" --set backupStore.s3.credentialsSecret.name=s3
  control_plane demo "version: $KUBE_VERSION, $NODE_PORT, backup: {enabled: false}"
  await_up_to_date demo
  backup renewed demo
  eventually prints '*SignatureDoesNotMatch*' readiness backup/renewed
  set_temporary_key platform
  await_ready backup/renewed
  expect 0 platform get pods -l "$BACKUP_STORE" -o 'jsonpath={..restartCount}'

  step "the platform's store assumes a role, and has no key"
  platform delete secret s3 >/dev/null
  role=$(mc idp openid ls --json m | jq -r '.[0].roleARN')
  install_chart "${values[@]}" --set "backupStore.role.arn=$role,backupStore.role.stsEndpoint=$MINIO_URL"
  round_trip by-role
}
