# shellcheck shell=bash
# Downloads official releases, and checks each against its published checksum. Sourced by tools.sh.

OS=$(uname -s | tr '[:upper:]' '[:lower:]')
ARCHITECTURE=$(uname -m | sed 's/x86_64/amd64/; s/aarch64/arm64/')

# download FILE URL CHECKSUMS_URL
download() {
  local digest
  echo "Downloading $2"
  mkdir -p "${1%/*}"
  curl -fsSL --retry 3 -o "$1.part" "$2"
  digest=$(openssl dgst -sha256 -r "$1.part" | cut -d' ' -f1)
  [[ $(curl -fsSL --retry 3 "$3") == *"$digest"* ]] || die "$2 doesn't match its checksum"
  chmod +x "$1.part"
  mv "$1.part" "$1"
}

# download_kubernetes VERSION PROGRAM...
download_kubernetes() {
  local program url file
  for program in "${@:2}"; do
    url=$KUBERNETES_DOWNLOADS/v$1/bin/$OS/$ARCHITECTURE/$program file=$TOOLS/kubernetes-$1/bin/$program
    [[ -x $file ]] || download "$file" "$url" "$url.sha256"
  done
}

# download_etcd VERSION
download_etcd() {
  local release=etcd-v$1-linux-$ARCHITECTURE bin=$TOOLS/etcd-$1/bin
  [[ ! -x $bin/etcdutl ]] || return 0
  download "$bin/release.tar.gz" "$ETCD_DOWNLOADS/v$1/$release.tar.gz" "$ETCD_DOWNLOADS/v$1/SHA256SUMS"
  tar -xzf "$bin/release.tar.gz" -C "$bin" --no-same-owner --strip-components 1 "$release"/{etcd,etcdctl,etcdutl}
  rm "$bin/release.tar.gz"
}

# download_kind VERSION
download_kind() {
  local url=https://github.com/kubernetes-sigs/kind/releases/download/v$1/kind-$OS-$ARCHITECTURE
  [[ $("$TOOLS/kind/bin/kind" version --quiet 2>/dev/null) == "$1" ]] || download "$TOOLS/kind/bin/kind" "$url" "$url.sha256sum"
}
