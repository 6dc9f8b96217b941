#!/usr/bin/env bash
# Installs what is missing of the named tools, under $MATRYOSHKA_CACHE. Only compilers and the
# sandbox's container runtime come from system packages.
#   tools.sh TOOL...; the end of this file lists them.
set -euo pipefail
. "$(dirname "$0")/env.sh"
. "$REPO/scripts/downloads.sh"
. "$REPO/scripts/go-tools.sh"

has() { command -v "$1" >/dev/null; }

system_packages() {
  has apt-get || die "install these, or your system's equivalents, and try again: $*"
  local package missing=
  for package; do
    [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) == installed ]] || missing+=" $package"
  done
  [[ $missing ]] || return 0
  echo "Installing$missing"
  as_root apt-get update -qq
  # shellcheck disable=SC2086 # a list of words
  as_root env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends $missing >/dev/null
}

install_micromamba() {
  local platform
  case $(uname -sm) in
    "Linux x86_64") platform=linux-64 ;;
    "Linux aarch64") platform=linux-aarch64 ;;
    "Darwin x86_64") platform=osx-64 ;;
    "Darwin arm64") platform=osx-arm64 ;;
    *) die "no tools are packaged for $(uname -sm)" ;;
  esac
  has curl || system_packages curl ca-certificates
  mkdir -p "$TOOLS/bin"
  curl -fsSL -o "$TOOLS/bin/micromamba" \
    "https://github.com/mamba-org/micromamba-releases/releases/download/2.3.2-0/micromamba-$platform"
  chmod +x "$TOOLS/bin/micromamba"
}

# conda DIRECTORY PACKAGE...
conda() {
  local prefix=$TOOLS/$1
  shift
  [[ $(cat "$prefix/.installed" 2>/dev/null) != "$*" ]] || return 0
  has micromamba || install_micromamba
  echo "Installing $*"
  rm -rf "$prefix"
  micromamba create -q -y -r "$TOOLS/mamba" -p "$prefix" --override-channels -c conda-forge "$@"
  echo "$*" >"$prefix/.installed"
}

install_rust() {
  has cc || system_packages gcc libc6-dev
  has cargo || curl -fsSL https://sh.rustup.rs | sh -s -- -y --no-modify-path
}

# The root filesystem of the sandbox's hosts.
install_worker() {
  local packages=systemd,systemd-sysv,dbus,iproute2,iptables,conntrack,procps,containerd,runc,containernetworking-plugins
  packages+=,openssh-server,sudo,curl,cloud-init,python3-cffi-backend # debootstrap misses the last
  system_packages debootstrap socat python3 openssh-client
  conda traefik traefik=3.7.1
  [[ $(cat "$TOOLS/worker.installed" 2>/dev/null) != "$packages" ]] || return 0
  echo "Installing a worker's root filesystem"
  as_root rm -rf --one-file-system "$TOOLS/worker"
  as_root unshare --mount debootstrap --variant=minbase --include="$packages" bookworm "$TOOLS/worker" "$(debian_mirror)" >/dev/null
  echo "$packages" >"$TOOLS/worker.installed"
}

is_debian() { grep -qsx ID=debian /etc/os-release; }

# debian_13 DIRECTORY PACKAGE...: unpacks their programs, without touching the machine's apt state.
debian_13() {
  local prefix=$TOOLS/$1 apt=$TOOLS/apt mirror deb
  shift
  mirror=$(debian_mirror)
  rm -rf "$apt" "$prefix"
  mkdir -p "$apt"/{lists/partial,cache/archives/partial} "$prefix"
  : >"$apt/status"
  echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror trixie main" >"$apt/sources.list"
  local options=(-qq -o "Dir::Etc::SourceList=$apt/sources.list" -o Dir::Etc::SourceParts=/nonexistent
    -o "Dir::State::Lists=$apt/lists" -o "Dir::Cache=$apt/cache" -o "Dir::State::status=$apt/status"
    -o "APT::Sandbox::User=$(id -un)")
  apt-get "${options[@]}" update
  (cd "$apt" && apt-get "${options[@]}" download "$@")
  for deb in "$apt"/*.deb; do dpkg -x "$deb" "$apt/root"; done
  mv "$apt/root/usr/bin" "$prefix/"
  rm -rf "$apt"
}

# Debian 13 has etcd 3.5. Elsewhere conda-forge's 3.4 does for the API tests.
install_packaged_etcd() {
  [[ ! -x $TOOLS/etcd/bin/etcd ]] || return 0
  is_debian || { conda etcd etcd; return; }
  echo "Installing etcd"
  debian_13 etcd etcd-server etcd-client
}

# The server and promtool, which conda-forge lacks.
install_prometheus() {
  local version=$1 prefix=$TOOLS/prometheus release
  [[ $(cat "$prefix/.installed" 2>/dev/null) != "$version" ]] || return 0
  echo "Installing prometheus=$version"
  if is_debian; then
    debian_13 prometheus "prometheus=$version+*" "promtool=$version+*"
  else
    has curl || system_packages curl ca-certificates
    release=prometheus-$version.$(uname -sm | sed 's/Linux /linux-/; s/Darwin /darwin-/; s/x86_64/amd64/; s/aarch64/arm64/')
    mkdir -p "$prefix/bin"
    curl -fsSL "https://github.com/prometheus/prometheus/releases/download/v$version/$release.tar.gz" |
      tar -xzf - -C "$prefix/bin" --strip-components 1 "$release"/{prometheus,promtool}
  fi
  echo "$version" >"$prefix/.installed"
}

# install_kubernetes VERSION PROGRAM...
install_kubernetes() {
  . "$REPO/scripts/versions.sh"
  if [[ " $PACKAGED_KUBERNETES " == *" $1 "* ]]; then
    # The clients have a kubectl of the newest packaged version.
    [[ ${*:2} == kubectl ]] || conda "kubernetes-$1" "kubernetes-server=$1"
  elif [[ $PROGRAMS == downloaded ]]; then
    download_kubernetes "$@"
  else
    build_kubernetes "$@"
  fi
}

# install_etcd VERSION
install_etcd() {
  . "$REPO/scripts/versions.sh"
  if [[ $1 == "$PACKAGED_ETCD" ]]; then
    install_packaged_etcd
  elif [[ $PROGRAMS == downloaded ]]; then
    download_etcd "$1"
  else
    build_etcd "$1"
  fi
}

install_containerd() {
  . "$REPO/scripts/versions.sh"
  build_containerd "$CONTAINERD_VERSION"
}

# install_conformance VERSION
install_conformance() {
  system_packages bind9-dnsutils netcat-openbsd
  build_conformance "$1"
  install_containerd
  # It is only unpacked, as installing it would start a server.
  [[ ! -d $TOOLS/nginx ]] || return 0
  (cd "$TOOLS" && apt-get download -qq nginx && dpkg -x nginx_*.deb nginx && rm nginx_*.deb)
}

for tool; do
  case $tool in
    rust) install_rust ;;
    clients) conda clients kubernetes-client=1.34.3 kubernetes-helm=4.2.0 jq openssl ;;
    lint) conda lint shellcheck=0.11.0 actionlint=1.7.12 ;;
    deny) conda deny cargo-deny=0.19.0 ;;
    kind) download_kind 0.33.0 ;;
    helm3) conda helm3 'kubernetes-helm>=3.17,<4' ;;
    etcd-*) install_etcd "${tool#etcd-}" ;;
    prometheus) install_prometheus 2.53.3 ;;
    kubectl-*) install_kubernetes "${tool#kubectl-}" kubectl ;;
    control-plane-*) install_kubernetes "${tool#control-plane-}" kube-{apiserver,controller-manager,scheduler} ;;
    kubernetes-*) install_kubernetes "${tool#kubernetes-}" kube-{apiserver,controller-manager,scheduler,proxy} kube{let,adm,ctl} ;;
    network-policies) system_packages nftables; build_network_policies 0.8.0 ;;
    conformance-*) install_conformance "${tool#conformance-}" ;;
    buildah) system_packages buildah debootstrap ;;
    netns) has ip || system_packages iproute2 ;;
    sandbox)
      system_packages containerd containernetworking-plugins iptables conntrack iproute2 procps \
        busybox-static libcap2-bin curl socat gcc libc6-dev
      conda sandbox coredns runc
      ;;
    containerd) install_containerd ;;
    worker) install_worker ;;
    s3) conda s3 seaweedfs=4.18; system_packages age zstd ;;
    minio) conda minio minio-server=2025.01.20.14.49.07 minio-client=2025.08.13.08.35.41 ;;
    gitops) conda gitops argocd-cli=3.4.3 ;;
    proxy) system_packages tinyproxy-bin socat ;;
    python) has python3 || system_packages python3 ;;
    haproxy) has haproxy || system_packages haproxy ;;
    *) die "unknown tool: $tool" ;;
  esac
done
