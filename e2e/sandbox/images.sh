# shellcheck shell=bash
# Stands in for a registry: builds images under their official names from local binaries. Each is
# as strict as the official one, with no shell and no tool that it lacks.

# Archives of images that were built in another way, each named after its reference.
IMAGE_ARCHIVES=$MATRYOSHKA_CACHE/images

# add ROOT PATH BINARY: copies a binary and the libraries that it needs.
add() {
  local library
  install -D -m 755 "$3" "$1$2"
  # ldd calls Go's position-independent binaries static, yet they need the loader.
  for library in $({ readelf -l "$3" | grep interpreter || true; ldd "$3"; } 2>/dev/null | grep -o '/[^] ]*'); do
    install -D -m 755 "$library" "$1$library"
  done
}

add_shell() {
  local applet
  add "$1" /bin/busybox /bin/busybox
  for applet in $(/bin/busybox --list); do [[ -e $1/bin/$applet ]] || ln -s busybox "$1/bin/$applet"; done
  mkdir -m 1777 "$1/tmp"
}

add_iptables() {
  local tool extensions=(/usr/lib/*/xtables)
  add "$1" /usr/bin/xtables-nft-multi /usr/sbin/xtables-nft-multi
  for tool in ip{,6}tables{,-save,-restore}; do ln -s xtables-nft-multi "$1/usr/bin/$tool"; done
  for tool in "${extensions[0]}"/*; do add "$1" "$tool" "$tool"; done
}

# fill ROOT REFERENCE: lays the image out, and prints its configuration.
fill() {
  local root=$1 name=${2%:*} tag=${2##*:}
  local binary=${name##*/}
  case $name in
    docker.io/library/matryoshka)
      install -D "$TARGET/static/$tag/matryoshka" "$root/usr/local/bin/matryoshka"
      echo '{"User": "65532:65532", "Entrypoint": ["/usr/local/bin/matryoshka"], "Cmd": ["operator"]}'
      ;;
    registry.k8s.io/kube-*)
      add "$root" "/usr/local/bin/$binary" "$TOOLS/kubernetes-${tag#v}/bin/$binary"
      [[ $binary != kube-apiserver ]] || setcap cap_net_bind_service=+ep "$root/usr/local/bin/$binary"
      [[ $binary != kube-proxy ]] || add_iptables "$root"
      echo '{}'
      ;;
    quay.io/coreos/etcd | registry.k8s.io/etcd)
      # The conformance suite and kubeadm ask for a patch of their own, and get ours of that minor.
      tag=${tag#v}
      [[ $name != registry.k8s.io/etcd ]] || tag=$(etcd_patch "${tag%.*}")
      for binary in etcd etcdctl etcdutl; do add "$root" "/usr/local/bin/$binary" "$(etcd_programs "$tag")/$binary"; done
      echo '{}'
      ;;
    registry.k8s.io/coredns/coredns)
      add "$root" /coredns "$TOOLS/sandbox/bin/coredns"
      setcap cap_net_bind_service=+ep "$root/coredns"
      echo '{"User": "65532:65532", "Entrypoint": ["/coredns"]}'
      ;;
    registry.k8s.io/e2e-test-images/*) fill_test_image "$root" "$binary" ;;
    registry.k8s.io/pause)
      install "$CLUSTER_DIRECTORY/pause" "$root/pause"
      echo '{"User": "65535:65535", "Entrypoint": ["/pause"]}'
      ;;
    docker.io/curlimages/curl)
      add_shell "$root"
      add "$root" /usr/bin/curl /usr/bin/curl
      echo '{"User": "100"}'
      ;;
    docker.io/alpine/openssl | docker.io/alpine/socat)
      add_shell "$root"
      add "$root" "/usr/bin/$binary" "/usr/bin/$binary"
      echo '{}'
      ;;
    ghcr.io/flannel-io/flannel)
      add_shell "$root"
      add_iptables "$root"
      add "$root" /opt/bin/flanneld "$MATRYOSHKA_COUNTERPARTS/flannel/flanneld"
      echo '{}'
      ;;
    ghcr.io/flannel-io/flannel-cni-plugin)
      add_shell "$root"
      add "$root" /flannel "$MATRYOSHKA_COUNTERPARTS/flannel/flannel"
      echo '{}'
      ;;
    registry.k8s.io/cluster-api/*)
      add "$root" /manager "$MATRYOSHKA_COUNTERPARTS/cluster-api/$binary"
      echo '{"User": "65532"}'
      ;;
    docker.io/clastix/kamaji)
      add "$root" /kamaji "$MATRYOSHKA_COUNTERPARTS/kamaji/kamaji"
      echo '{"User": "65532:65532", "Entrypoint": ["/kamaji"]}'
      ;;
    *) die "there is no recipe for the image $2" ;;
  esac
}

sha256() { openssl dgst -sha256 -r "$1" | cut -d' ' -f1; }

# build_image REFERENCE: prints a new directory with layer.tar and config.json.
build_image() {
  local work config
  work=$(mktemp -d "$CLUSTER_DIRECTORY/image.XXXXXX")
  mkdir -m 755 "$work/root"
  config=$(fill "$work/root" "$1")
  tar -C "$work/root" --sort=name --mtime=@0 --owner=0 --group=0 --xattrs --xattrs-include=security.capability \
    -cf "$work/layer.tar" .
  jq --arg layer "sha256:$(sha256 "$work/layer.tar")" --arg architecture "$(dpkg --print-architecture)" '{
    $architecture, os: "linux", rootfs: {type: "layers", diff_ids: [$layer]},
    config: (. + {Env: ["PATH=/usr/local/bin:/usr/bin:/bin"]})}' <<<"$config" >"$work/config.json"
  echo "$work"
}

# image_archive REFERENCE: prints the path of an archive that containerd imports. Only our own image changes under its name.
image_archive() {
  local archive=$CLUSTER_DIRECTORY/images/${1//\//_}.tar work
  if [[ -e $IMAGE_ARCHIVES/${archive##*/} ]]; then
    archive=$IMAGE_ARCHIVES/${archive##*/}
  elif [[ $1 == */matryoshka:* || ! -e $archive ]]; then
    mkdir -p "$CLUSTER_DIRECTORY/images"
    work=$(build_image "$1")
    jq -n --arg reference "$1" '[{Config: "config.json", RepoTags: [$reference], Layers: ["layer.tar"]}]' >"$work/manifest.json"
    tar -C "$work" -cf "$archive" manifest.json config.json layer.tar
    rm -rf "$work"
  fi
  echo "$archive"
}

# import_images "WORDS THAT RUN A COMMAND ON A MACHINE" REFERENCE...
import_images() {
  local reference archive
  for reference in "${@:2}"; do
    [[ $reference == */matryoshka:* || -z $($1 ctr -n k8s.io images list -q "name==$reference") ]] || continue
    archive=$(image_archive "$reference")
    $1 ctr -n k8s.io images import - <"$archive" >/dev/null
  done
}

# Puts them on every node of the host cluster.
provide_images() {
  local node
  for node in $(node_names); do import_images "node_exec $node" "$@"; done
}
