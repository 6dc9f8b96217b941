# shellcheck shell=bash
# Real cloud-init runs an EtcdadmConfig's data on a host, and the etcd there then stores a ControlPlane.
# etcdadm isn't packaged anywhere that we install from, so a script of the config's own takes its name and starts etcd.

HOST=31
# shellcheck disable=SC2016 # it must stay text
ODD='a "b" '\''c'\'' $(touch /tmp/ran) `touch /tmp/ran` \n: # ${#a}'

prepare() {
  needs_sandbox "its host is a machine in the namespace cluster"
  "$REPO/scripts/tools.sh" worker
  load_control_plane_images "$KUBE_VERSION"
}

clean_up() { in_sandbox host_down $HOST; }

on_host() { in_sandbox host_exec $HOST "$@"; }

stand_in() {
  cat <<END
#!/bin/bash -e
printf '[%s]' "\$@" "\$HTTPS_PROXY" >/tmp/arguments
cd /etc/etcd/pki
openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=member -CA ca.crt -CAkey ca.key \\
  -addext subjectAltName=IP:10.250.0.$HOST -addext basicConstraints=CA:FALSE -keyout server.key -out server.crt
systemd-run --working-directory \$PWD etcd --data-dir /var/lib/etcd --cert-file server.crt --key-file server.key --client-cert-auth \\
  --trusted-ca-file ca.crt --listen-client-urls https://10.250.0.$HOST:2379 --advertise-client-urls https://10.250.0.$HOST:2379
END
}

config() {
  jq -n --arg odd "$ODD" --arg script "$(stand_in)" --arg bundle "$(secret_file other-ca tls.crt)" '{
    apiVersion: "bootstrap.cluster.x-k8s.io/v1beta1", kind: "EtcdadmConfig",
    metadata: {name: "first", labels: {"cluster.x-k8s.io/cluster-name": "store"}},
    spec: {
      etcdadmInstallCommands: ["install /root/stand-in /usr/local/bin/etcdadm"],
      preEtcdadmCommands: ["echo \"before on {{ ds.meta_data[\"local-hostname\"] }}\" >/tmp/order"],
      postEtcdadmCommands: ["cat /run/cluster-api/bootstrap-success.complete >>/tmp/order\necho after >>/tmp/order"],
      cloudInitConfig: {version: "3.5.16", installDir: $odd},
      proxy: {httpsProxy: $odd, noProxy: ["a", "b"]},
      registryMirror: {endpoint: "mirror.test:5000/v2", caCert: $bundle},
      certBundles: [{name: "other", data: $bundle}],
      ntp: {enabled: false, servers: ["time.test"]},
      files: [
        {path: "/root/stand-in", content: $script},
        {path: "/tmp/odd", permissions: "0604", owner: "root:adm", content: "\($odd)\n \($odd)\n"},
        {path: "/tmp/odd", permissions: "0604", owner: "root:adm", append: true, encoding: "base64", content: ("more" | @base64)},
        {path: "/tmp/binary", contentFrom: {secret: {name: "parts", key: "binary"}}}],
      users: [
        {name: "ops", gecos: "A \"b\" $(c)", groups: "adm,sudo", shell: "/bin/bash", sudo: "ALL=(ALL) NOPASSWD:ALL", homeDir: "/srv/ops",
         lockPassword: false, passwdFrom: {secret: {name: "parts", key: "hash"}}, sshAuthorizedKeys: ["ssh-ed25519 AAAA yes: no"]},
        {name: "gone", inactive: true, primaryGroup: "users"}]}}'
}

scenario() {
  install_chart
  restricted_namespace "$NAMESPACE"
  { printf '{{ x }}'; head -c 1000 /dev/urandom; } >"$WORK/binary"
  openssl passwd -6 word >"$WORK/hash"
  host create secret generic parts --from-file "$WORK/binary" --from-file "$WORK/hash" >/dev/null
  host apply -f - <<<'{apiVersion: matryoshka.onmetal.de/v1alpha1, kind: KubeCertificate, metadata: {name: other-ca}, spec: {secretName: other-ca, isCA: true}}' >/dev/null
  await_ready kubecertificate/other-ca
  config | host create -f - >/dev/null
  await_ready etcdadmconfig/first

  step "cloud-init accepts the data, and runs it"
  in_sandbox equipped_host_up $HOST "$KUBE_VERSION"
  on_host install -m 755 /dev/stdin /usr/local/bin/etcd <"$ETCD_PROGRAMS/etcd"
  secret_file first value | on_host install -D /dev/stdin /var/lib/cloud/seed/nocloud/user-data
  on_host sh -ec 'cd /var/lib/cloud/seed/nocloud; echo "{instance-id: one, local-hostname: member-one}" >meta-data
    echo "{network: {config: disabled}, locale: false, resize_rootfs: false, growpart: {mode: \"off\"}}" \
      >/etc/cloud/cloud.cfg.d/99-container.cfg
    cloud-init init --local; cloud-init init; cloud-init modules --mode config; cloud-init modules --mode final
    cloud-init devel render user-data | grep -v "^## template" >/tmp/rendered' >"$WORK/log" 2>&1 || die "$(tail -n 30 "$WORK/log")"
  expect 'Valid *' on_host cloud-init schema --config-file /tmp/rendered
  expect $'before on member-one\nsuccess\nafter' on_host cat /tmp/order
  cmp <(printf '[%s]' init --init-system systemd --version 3.5.16 --install-dir "$ODD" "$ODD") <(on_host cat /tmp/arguments)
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

  step "its two Secrets are all that a ControlPlane needs"
  control_plane user "version: $KUBE_VERSION, etcd: {external: {servers: ['https://10.250.0.$HOST:2379'],
    certificateAuthoritySecret: {name: store-etcd}, keySecret: {name: store-apiserver-etcd-client}}}"
  await_up_to_date user
  expect configmap/stored within user create configmap stored -o name
}
