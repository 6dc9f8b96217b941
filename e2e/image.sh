# shellcheck shell=bash
# Builds the Dockerfile with buildah, for the namespace cluster. No registry is asked: the base image is made here.

BUILDAH_HOME=$MATRYOSHKA_CACHE/buildah

# These settings need no privilege beyond root's own files.
buildah() {
  as_root env BUILDAH_ISOLATION=chroot TMPDIR="$BUILDAH_HOME/tmp" buildah --storage-driver vfs \
    --root "$BUILDAH_HOME/storage" --runroot "$BUILDAH_HOME/run" "$@"
}

# make_base_image REFERENCE: Debian with a C compiler and this machine's Rust, which is less than the official one has.
make_base_image() {
  local container root version=${1##*:}
  [[ $(rustc --version) == "rustc ${version%-*}."* ]] || die "the Dockerfile builds with Rust ${version%-*}; install that"
  container=$(buildah from scratch)
  root=$(buildah mount "$container")
  as_root unshare --mount debootstrap --variant=minbase --include=gcc,libc6-dev "${version#*-}" "$root" "$(debian_mirror)" >/dev/null
  as_root cp -R "$(rustc --print sysroot)"/{bin,lib} "$root/usr/local/"
  # This machine may reach its package mirrors through a CA of its own.
  as_root install -D -m 644 {,"$root"}/etc/ssl/certs/ca-certificates.crt
  buildah config --env CARGO_HOME=/usr/local/cargo --env PATH=/usr/local/bin:/usr/bin "$container"
  buildah commit --quiet --rm "$container" "$1" >/dev/null
}

# build_dockerfile REFERENCE: afterwards the namespace cluster's nodes and workers can load that image.
build_dockerfile() {
  local base archives=$MATRYOSHKA_CACHE/images
  "$REPO/scripts/tools.sh" rust buildah
  mkdir -p "$BUILDAH_HOME/tmp" "$archives"
  base=docker.io/library/$(sed -n 's/^FROM \(.*\) AS build$/\1/p' "$REPO/Dockerfile")
  buildah inspect --type image "$base" >/dev/null 2>&1 || make_base_image "$base"
  echo "Building the Dockerfile"
  buildah build --pull-never --tag "$1" "$REPO" >"$BUILDAH_HOME/build.log" 2>&1 || die "$(tail -n 30 "$BUILDAH_HOME/build.log")"
  as_root rm -f "$archives/new.tar"
  buildah push --quiet "$1" "docker-archive:$archives/new.tar:$1"
  mv "$archives/new.tar" "$archives/${1//\//_}.tar"
  buildah rmi "$1" >/dev/null
}
