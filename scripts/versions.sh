# shellcheck shell=bash
# shellcheck disable=SC2034 # the scripts that source this file use the variables
# Chooses the versions of Kubernetes and etcd that the tests and the demo run. Source it after env.sh.
#
# PROGRAMS says where they come from:
#   downloaded  the official releases, at the patches of src/render/versions.rs
#   built       Go tools, at the nearest patches that the Go module mirror is known to have
#   packaged    conda-forge's Kubernetes and Debian's etcd, which are older but need no build
# Without it they are downloaded, or else come as PROGRAMS_FALLBACK says, which is `built` by default.

KUBERNETES_DOWNLOADS=https://dl.k8s.io/release
ETCD_DOWNLOADS=https://github.com/etcd-io/etcd/releases/download
PACKAGED_KUBERNETES="1.22.4 1.30.3 1.31.4 1.32.3 1.33.4 1.34.3"
PACKAGED_ETCD=3.5.16
BUILT_KUBERNETES="1.35.12 1.36.8 1.37.3"
CONTAINERD_VERSION=2.4.2
VERSION_TABLE=$REPO/src/render/versions.rs

# table_field KUBERNETES_VERSION FIELD: the value in the row of that minor.
table_field() { grep "newest_patch: \"$(cut -d. -f1,2 <<<"$1")\\." "$VERSION_TABLE" | sed -E "s/.* $2: \"?([^\", ]+).*/\\1/"; }

MINORS=$(sed -nE 's/.*newest_patch: "([0-9]+\.[0-9]+)\..*/\1/p' "$VERSION_TABLE" | xargs)
NEWEST_VERSION=$(table_field "${MINORS##* }" newest_patch)

# kubernetes_patch MINOR: the patch of it that is tested.
kubernetes_patch() {
  if [[ $PROGRAMS == downloaded ]]; then
    table_field "$1" newest_patch
  else
    tr ' ' '\n' <<<"$PACKAGED_KUBERNETES $BUILT_KUBERNETES" | grep "^$1\\."
  fi
}

# etcd_patch MINOR: our default patch of it.
etcd_patch() { sed -nE "s/^const ETCD_.* = \"($1\\.[0-9]+)\";/\\1/p" "$VERSION_TABLE"; }

# etcd_for KUBERNETES_VERSION: the etcd that a new control plane gets in the tests.
etcd_for() {
  if [[ $PROGRAMS == packaged ]]; then echo $PACKAGED_ETCD; else etcd_patch "$(table_field "$1" etcd | cut -c6- | tr _ .)"; fi
}

# etcd_programs VERSION: the directory with etcd, etcdctl and etcdutl.
etcd_programs() { if [[ $1 == "$PACKAGED_ETCD" ]]; then echo "$TOOLS/etcd/bin"; else echo "$TOOLS/etcd-$1/bin"; fi; }

pause_image() { echo "registry.k8s.io/pause:$(table_field "$1" pause)"; }

core_dns_image() { echo "registry.k8s.io/coredns/coredns:v$(table_field "$1" core_dns)"; }

can_download() {
  curl -fsIL --max-time 10 "$KUBERNETES_DOWNLOADS/v$NEWEST_VERSION/bin/linux/amd64/kubectl.sha256" >/dev/null 2>&1
}

if [[ -z ${PROGRAMS:-} ]]; then
  if can_download; then PROGRAMS=downloaded; else PROGRAMS=${PROGRAMS_FALLBACK:-built}; fi
  [[ $PROGRAMS != packaged ]] || echo "Kubernetes $NEWEST_VERSION can't be downloaded here, so this uses the packaged" \
    "${PACKAGED_KUBERNETES##* } with etcd $PACKAGED_ETCD. To build the supported versions, set PROGRAMS=built." >&2
fi
export PROGRAMS
case $PROGRAMS in
  downloaded | built) KUBE_VERSION=$(kubernetes_patch "${MINORS##* }") ;;
  packaged) KUBE_VERSION=${PACKAGED_KUBERNETES##* } ;;
  *) die "PROGRAMS must be downloaded, built or packaged, not \"$PROGRAMS\"" ;;
esac
ETCD_VERSION=$(etcd_for "$KUBE_VERSION")
ETCD_PROGRAMS=$(etcd_programs "$ETCD_VERSION")
# kubectl supports one minor of skew, so the one that fits the host comes first.
PATH=$TOOLS/kubernetes-$KUBE_VERSION/bin:$PATH
