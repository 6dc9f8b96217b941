# shellcheck shell=bash
# Stands in for the sites that hosts download from, and for a registry, each in its own layout.

DOWNLOADS=$CLUSTER_DIRECTORY/downloads
ARCHITECTURE=$(dpkg --print-architecture)

publish_kubernetes() {
  local program directory=$DOWNLOADS/kubernetes/v$1/bin/linux/$ARCHITECTURE
  mkdir -p "$directory"
  for program in "$TOOLS/kubernetes-$1"/bin/{kubelet,kubeadm,kubectl}; do
    ln -sf "$program" "$directory/"
    sha256 "$program" >"$directory/${program##*/}.sha256"
  done
}

# publish_archive PATH CHECKSUM_SUFFIX TAR_ARGUMENT...
publish_archive() {
  mkdir -p "$DOWNLOADS/${1%/*}"
  tar -c "${@:3}" | gzip -1 >"$DOWNLOADS/$1"
  echo "$(sha256 "$DOWNLOADS/$1")  ${1##*/}" >"$DOWNLOADS/$1.$2"
}

# runc and the CNI plugins are Debian's builds, as version 0.
publish_runtime() {
  publish_archive "containerd/v$CONTAINERD_VERSION/containerd-static-$CONTAINERD_VERSION-linux-$ARCHITECTURE.tar.gz" sha256sum -C "$TOOLS/containerd" \
    bin/{containerd,containerd-shim-runc-v2,ctr}
  publish_archive "cni/v0/cni-plugins-linux-$ARCHITECTURE-v0.tgz" sha256 -C "$TOOLS/worker/usr/lib/cni" bridge host-local loopback portmap
  install -D "$TOOLS/worker/usr/sbin/runc" "$DOWNLOADS/runc/v0/runc.$ARCHITECTURE"
  (cd "$DOWNLOADS/runc/v0" && sha256sum "runc.$ARCHITECTURE" >runc.sha256sum)
}

# publish_etcd VERSION: in the layout of etcd's releases.
publish_etcd() {
  publish_archive "etcd/v$1/etcd-v$1-linux-$ARCHITECTURE.tar.gz" sha256 -C "$(etcd_programs "$1")/.." bin/{etcd,etcdctl}
}

# blob DIRECTORY FILE TYPE: moves the file in, and prints its descriptor.
blob() {
  local digest
  digest=sha256:$(sha256 "$2")
  jq -n --arg digest "$digest" --arg mediaType "application/vnd.oci.image.$3" --argjson size "$(stat -c %s "$2")" '$ARGS.named'
  mv "$2" "$1/blobs/$digest"
}

publish_images() {
  local reference name directory manifest work
  for reference; do
    name=${reference#*/} && directory=$DOWNLOADS/v2/${name%:*} && manifest=$directory/manifests/${name##*:}
    [[ $reference == */matryoshka:* || ! -e $manifest ]] || continue
    mkdir -p "$directory"/{blobs,manifests}
    work=$(build_image "$reference")
    { blob "$directory" "$work/config.json" config.v1+json; blob "$directory" "$work/layer.tar" layer.v1.tar; } |
      jq -s '{schemaVersion: 2, config: .[0], layers: .[1:]}' >"$manifest"
    cp "$manifest" "$directory/manifests/sha256:$(sha256 "$manifest")"
    rm -rf "$work"
  done
}

serve_downloads() { cd "$DOWNLOADS" && exec python3 "$SANDBOX/downloads.py" "$NODE_IP" "$1" 2>"$CLUSTER_DIRECTORY/logs/downloads.log"; }
