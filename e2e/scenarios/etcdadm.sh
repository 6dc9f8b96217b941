# shellcheck shell=bash
# Real cloud-init runs the data of three EtcdadmConfigs with the real etcdadm, and their etcd stores a ControlPlane.

MEMBERS=(31 32 33)
ETCD='{"etcdReleaseURL": "http://10.250.0.1:8070/etcd"}'
# shellcheck disable=SC2016 # it must stay text
ODD='a "b" '\''c'\'' $(touch /tmp/ran) `touch /tmp/ran` \n: # ${#a}'

prepare() {
  needs_counterpart etcdadm
  "$REPO/scripts/tools.sh" worker "etcd-$(etcd_patch 3.5)"
  load_control_plane_images "$KUBE_VERSION"
}

clean_up() {
  local number
  for number in "${MEMBERS[@]}"; do in_sandbox host_down "$number"; done
}

on() { in_sandbox host_exec "$@"; }

on_host() { on 31 "$@"; }

# A config with every field of cloud-config, and text that a shell, YAML or Jinja could take for its own.
full_config() {
  jq -n --arg odd "$ODD" --argjson etcd "$ETCD" --arg bundle "$(secret_file other-ca tls.crt)" '{
    apiVersion: "bootstrap.cluster.x-k8s.io/v1beta1", kind: "EtcdadmConfig",
    metadata: {name: "first", labels: {"cluster.x-k8s.io/cluster-name": "store"}},
    spec: {
      cipherSuites: "TLS_ECDHE_RSA_WITH_AES_128_GCM_SHA256",
      preEtcdadmCommands: ["echo \"before on {{ ds.meta_data[\"local-hostname\"] }}\" >/tmp/order"],
      postEtcdadmCommands: ["cat /run/cluster-api/bootstrap-success.complete >>/tmp/order\necho after >>/tmp/order"],
      cloudInitConfig: $etcd,
      proxy: {httpsProxy: $odd, noProxy: ["a", "127.0.0.1", "10.250.0.1", "10.250.0.31"]},
      registryMirror: {endpoint: "mirror.test:5000/v2", caCert: $bundle},
      certBundles: [{name: "other", data: $bundle}],
      ntp: {enabled: false, servers: ["time.test"]},
      files: [
        {path: "/tmp/odd", permissions: "0604", owner: "root:adm", content: "\($odd)\n \($odd)\n"},
        {path: "/tmp/odd", permissions: "0604", owner: "root:adm", append: true, encoding: "base64", content: ("more" | @base64)},
        {path: "/tmp/binary", contentFrom: {secret: {name: "parts", key: "binary"}}}],
      users: [
        {name: "ops", gecos: "A \"b\" $(c)", groups: "adm,sudo", shell: "/bin/bash", sudo: "ALL=(ALL) NOPASSWD:ALL", homeDir: "/srv/ops",
         lockPassword: false, passwdFrom: {secret: {name: "parts", key: "hash"}}, sshAuthorizedKeys: ["ssh-ed25519 AAAA yes: no"]},
        {name: "gone", inactive: true, primaryGroup: "users"}]}}'
}

# boot N CONFIG: the host has etcdadm already, because it can't fetch the source.
boot() {
  in_sandbox equipped_host_up "$1" "$KUBE_VERSION"
  on "$1" install /dev/stdin /usr/local/bin/etcdadm <"$MATRYOSHKA_COUNTERPARTS/etcdadm/etcdadm"
  secret_file "$2" value | in_sandbox run_cloud_init "$1" "member-$1" >"$WORK/$1.log" 2>&1 || die "$(tail -n 30 "$WORK/$1.log")"
  on "$1" test -e /run/cluster-api/bootstrap-success.complete || die "$(tail -n 30 "$WORK/$1.log")"
}

count_members() { on 32 /opt/bin/etcdctl.sh member list | grep -c started; }

scenario() {
  install_chart
  restricted_namespace "$NAMESPACE"
  in_sandbox publish_etcd "$(etcd_patch 3.5)"
  "$REPO/e2e/sandbox/cluster.sh" "$CLUSTER" inside serve_downloads 8070 &
  first_member
  other_members

  step "their two Secrets are all that a ControlPlane needs"
  control_plane user "version: $KUBE_VERSION, etcd: {external: {servers: [$(printf "'https://10.250.0.%s:2379', " "${MEMBERS[@]}")],
    certificateAuthoritySecret: {name: store-etcd}, keySecret: {name: store-apiserver-etcd-client}}}"
  await_up_to_date user
  expect configmap/stored within user create configmap stored -o name
  renewal

  step "it outlives the first member"
  in_sandbox host_down 31
  eventually within user create configmap later
  within user get configmap stored >/dev/null
}

first_member() {
  { printf '{{ x }}'; head -c 1000 /dev/urandom; } >"$WORK/binary"
  openssl passwd -6 word >"$WORK/hash"
  host create secret generic parts --from-file "$WORK/binary" --from-file "$WORK/hash" >/dev/null
  host apply -f - <<<'{apiVersion: matryoshka.onmetal.de/v1alpha1, kind: KubeCertificate, metadata: {name: other-ca}, spec: {secretName: other-ca, isCA: true}}' >/dev/null
  await_ready kubecertificate/other-ca
  full_config | host create -f - >/dev/null
  await_ready etcdadmconfig/first

  step "cloud-init accepts data with every field, and etcdadm starts the first member"
  boot 31 first
  expect 'Valid *' on_host cloud-init schema --config-file /tmp/rendered
  expect $'before on member-31\nsuccess\nafter' on_host cat /tmp/order
  expect '*Cipher is ECDHE-RSA-AES128-GCM-SHA256*' handshake 31 2379 -tls1_2
  expect_failure '*handshake failure*' handshake 31 2379 -tls1_2 -cipher ECDHE-RSA-AES256-GCM-SHA384
  cmp <(printf '%s\n %s\nmore' "$ODD" "$ODD") <(on_host cat /tmp/odd)
  cmp "$WORK/binary" <(on_host cat /tmp/binary)
  expect $'604 adm\n600 root\n600 root' on_host stat -c '%a %G' /tmp/odd /tmp/binary /etc/etcd/pki/ca.key
  on_host test ! -e /tmp/ran
  # These only look up the route, and send nothing.
  local route=(on_host ip route get 169.254.169.254 ipproto tcp)
  on_host ip route replace default via 10.250.0.1
  expect_failure '*Permission denied*' "${route[@]}" dport 80 uid 65534
  expect '*via 10.250.0.1*' "${route[@]}" dport 80 uid 0
  expect '*via 10.250.0.1*' "${route[@]}" dport 53 uid 65534
  # shellcheck disable=SC2016 # it must stay text
  expect 'ops:x:*:A "b" $(c):/srv/ops:/bin/bash' on_host getent passwd ops
  expect "ops:$(cat "$WORK/hash"):*" on_host getent shadow ops
  expect 'gone:*:1:' on_host getent shadow gone
  expect 'ssh-ed25519 AAAA yes: no' on_host cat /srv/ops/.ssh/authorized_keys
  on_host openssl verify /etc/containerd/certs.d/mirror.test:5000/v2/ca.crt >/dev/null
  expect '*https://mirror.test:5000/v2*' on_host containerd config dump
  # shellcheck disable=SC2016 # the host's shell expands it
  on_host sh -c 'cat /proc/$(pidof containerd)/environ' | grep -qzxF "HTTPS_PROXY=$ODD"
}

# handshake N PORT [OPENSSL_ARGUMENT...]
handshake() {
  on "$1" sh -c 'cd /etc/etcd/pki && exec openssl s_client -verify_return_error -CAfile ca.crt -cert peer.crt -key peer.key "$@"' - \
    -connect "10.250.0.$1:$2" -verify_ip "10.250.0.$1" "${@:3}" </dev/null
}

other_members() {
  local number process processes=()
  step "two members with the default data join at once, although the first URL is dead"
  host create secret generic store-etcd-init --from-literal clientUrls=https://10.250.0.1:1,https://10.250.0.31:2379 >/dev/null
  for number in 32 33; do
    host create -f - >/dev/null <<<"{apiVersion: bootstrap.cluster.x-k8s.io/v1beta1, kind: EtcdadmConfig,
      metadata: {name: member-$number, labels: {cluster.x-k8s.io/cluster-name: store}}, spec: {cloudInitConfig: $ETCD}}"
    await_ready "etcdadmconfig/member-$number"
    boot "$number" "member-$number" &
    processes+=($!)
  done
  for process in "${processes[@]}"; do wait "$process"; done
  expect 3 count_members
}

# lasts_months N PORT: whether the certificate that etcd presents is valid for 300 more days.
lasts_months() { handshake "$@" 2>/dev/null | openssl x509 -noout -checkend $((300 * 86400)); }

renewal() {
  step "certificates that near their end are renewed, and etcd uses them without a restart"
  # The same script, with other periods, first issues certificates that last 100 days.
  on 32 sed 's/120 \*/400 */; s/-days 365/-days 100/' /etc/etcd/renew-certificates.sh | quietly on 32 sh
  expect_failure '*will expire' lasts_months 32 2379
  expect active on 32 systemctl is-active etcd-renew-certificates.timer
  on 32 systemctl start etcd-renew-certificates.service
  expect '*will not expire' lasts_months 32 2379
  expect '*will not expire' lasts_months 32 2380
  on 32 /opt/bin/etcdctl.sh endpoint health --cluster >/dev/null
}
