# shellcheck shell=bash
# What the scenarios with hosts over SSH share.

. "$REPO/e2e/workers.sh"
OLD_VERSION=$(kubernetes_patch 1.36)
DOWNLOADS_URL=http://10.250.0.1:8070
PASSWORD="it's \$(a) \"secret\""
# The disk is shared with everything else, and the machine has cgroup v1. The versions are those of e2e/sandbox/downloads.sh.
# shellcheck disable=SC2034 # for the scenarios
HOST_SETTINGS="kubeletExtraArgs: {image-gc-high-threshold: '100', eviction-hard: 'memory.available<100Mi', fail-cgroupv1: 'false'},
  ignorePreflightErrors: [SystemVerification],
  registry: {mirrors: {registry.k8s.io: {endpoint: ['$DOWNLOADS_URL']}, docker.io: {endpoints: ['$DOWNLOADS_URL']}}},
  downloads: {kubernetes: '$DOWNLOADS_URL/kubernetes', containerd: '$DOWNLOADS_URL/containerd', containerdVersion: $CONTAINERD_VERSION,
    runc: '$DOWNLOADS_URL/runc', runcVersion: '0', cniPlugins: '$DOWNLOADS_URL/cni', cniPluginsVersion: '0'}"
# shellcheck disable=SC2034
NETWORK_FILE='{src: configmap/network/list, dst: /etc/cni/net.d/10-pods.conflist}'

prepare_hosts() {
  prepare_workers
  "$REPO/scripts/tools.sh" containerd kubernetes-{"$OLD_VERSION","$KUBE_VERSION"}
}

# For `clean_up`: what a failure left can't be reset once its host is gone.
abandon_machines() {
  host annotate machines.devops.k8s.io --all --overwrite matryoshka.onmetal.de/deletion-timeout=0s >/dev/null 2>&1 || true
}

# on N COMMAND...
on() { in_sandbox host_exec "$@"; }

# offer_downloads IMAGE...: also a network plugin's settings, and the Secrets `password` and `key`.
offer_downloads() {
  local version
  for version in $OLD_VERSION "$KUBE_VERSION"; do
    in_sandbox publish_kubernetes "$version"
    in_sandbox publish_images "registry.k8s.io/kube-proxy:v$version" "$(pause_image "$version")" "$(core_dns_image "$version")"
  done
  in_sandbox publish_runtime
  in_sandbox publish_images "$CURL_IMAGE" "$@"
  "$REPO/e2e/sandbox/cluster.sh" "$CLUSTER" inside serve_downloads "${DOWNLOADS_URL##*:}" &
  eventually curl --silent --fail "$DOWNLOADS_URL"

  host create configmap network --from-literal 'list={"cniVersion": "0.4.0", "name": "pods", "plugins": [{"type": "bridge",
    "bridge": "cni0", "isDefaultGateway": true, "ipMasq": true, "ipam": {"type": "host-local", "subnet": "10.245.0.0/24"}}]}' >/dev/null
  ssh-keygen -q -t "${KEY_TYPE:-ed25519}" -N 'pass phrase' -f "$WORK/key"
  host create secret generic key --from-file "ssh-privatekey=$WORK/key" --from-literal 'passphrase=pass phrase' >/dev/null
  host create secret generic password --from-literal "password=$PASSWORD"$'\n' >/dev/null
}

# add_sudoer N: the user `admin`, whom sudo asks for the password.
add_sudoer() {
  on "$1" useradd --create-home --groups sudo admin
  on "$1" chpasswd <<<"admin:$PASSWORD"
}

# authorize_key N USER_HOME
authorize_key() { on "$1" install -D -m 644 /dev/stdin "$2/.ssh/authorized_keys" <"$WORK/key.pub"; }

# devops KIND NAME SPEC_FIELDS [ANNOTATIONS]
devops() {
  host apply -f - >/dev/null <<END
apiVersion: devops.k8s.io/v1
kind: $1
metadata: {name: $2, annotations: {${4:-}}}
spec: {$3}
END
}

# standing OBJECT: its phase, and what is left to do.
standing() {
  host get "$1" -o json | jq -r 'select(.status.observedGeneration == .metadata.generation) | .status
    | [.phase, .reason, .message] | map(select(.)) | join(": ")'
}

# traces N: all that an installation could leave behind.
traces() {
  on "$1" sh -c 'find /etc /opt /usr/local -type f -o -type l | sort | xargs md5sum 2>/dev/null; ls /var/lib /opt
    ps -eo comm= | grep -E "kube|containerd|pause|etcd|coredns" | sort; ip -o link | cut -d: -f2 | cut -d@ -f1
    iptables-save | grep -c -E "KUBE|CNI"; grep kubelet /proc/mounts | wc -l' | grep -vx sudo
}
