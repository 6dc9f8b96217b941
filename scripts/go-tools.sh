# shellcheck shell=bash
# Builds programs as Go tools, for machines that can't reach the official downloads. The go command checks every module
# against Go's checksum database. Sourced by tools.sh.

# go_module NAME MODULE@VERSION...: changes to a small module of ours that requires them.
go_module() {
  local directory=$TOOLS/go/$1 requirement
  has go || die "install Go 1.26 or newer, and try again: $2 can't be downloaded here, so it must be built"
  mkdir -p "$directory"
  cd "$directory" || exit
  [[ ! -f go.sum ]] || return 0
  rm -f go.mod
  go mod init tools 2>/dev/null
  for requirement in "${@:2}"; do go mod edit -require "$requirement"; done
}

# go_build OUTPUT PACKAGE [LINKER_FLAGS]
go_build() {
  [[ ! -x $1 ]] || return 0
  local command=(build)
  [[ $1 != *.test ]] || command=(test -c -vet=off)
  echo "Building ${1#"$TOOLS/"}, which can take many minutes"
  # Debugging information is a tenth of the build's time.
  CGO_ENABLED=0 go "${command[@]}" -mod=mod -trimpath -gcflags all=-dwarf=false -ldflags "-s -w ${3:-}" -o "$1" "$2"
}

# build_kubernetes VERSION PROGRAM...
build_kubernetes() (
  local version=$1 minor=${1#*.} flags='' manifest module package program
  go_module "kubernetes-$version" "k8s.io/kubernetes@v$version"
  if [[ ! -f go.sum ]]; then
    # Kubernetes names the modules of its own repository at v0.0.0, and publishes them as v0.MINOR.PATCH.
    manifest=$(go list -mod=mod -m -f '{{.GoMod}}' "k8s.io/kubernetes@v$version")
    for module in $(go mod edit -json "$manifest" | jq -r '.Replace[].Old.Path'); do
      go mod edit -replace "$module=$module@v0.$minor"
    done
    # The programs take their GODEBUG defaults from the main module.
    go mod edit -go "$(go mod edit -json "$manifest" | jq -r .Go)"
  fi
  for package in k8s.io/component-base/version k8s.io/client-go/pkg/version; do
    flags+=" -X $package.gitVersion=v$version -X $package.gitMajor=1 -X $package.gitMinor=${minor%.*}"
  done
  for program in "${@:2}"; do
    case $program in
      e2e.test) package=k8s.io/kubernetes/test/e2e ;;
      ginkgo) package=github.com/onsi/ginkgo/v2/ginkgo ;;
      sample-apiserver) package=k8s.io/sample-apiserver ;;
      */*) package=k8s.io/kubernetes/$program ;;
      *) package=k8s.io/kubernetes/cmd/$program ;;
    esac
    go_build "$TOOLS/kubernetes-$version/bin/${program##*/}" "$package" "$flags"
  done
)

# build_etcd VERSION
build_etcd() (
  local bin=$TOOLS/etcd-$1/bin
  go_module "etcd-$1" go.etcd.io/etcd/{server,etcdctl,etcdutl}"/v3@v$1"
  go_build "$bin/etcd" go.etcd.io/etcd/server/v3
  go_build "$bin/etcdctl" go.etcd.io/etcd/etcdctl/v3
  go_build "$bin/etcdutl" go.etcd.io/etcd/etcdutl/v3
)

# Its makers publish it only as an image.
build_network_policies() (
  go_module network-policies "sigs.k8s.io/kube-network-policies@v$1"
  go_build "$TOOLS/network-policies/bin/kube-network-policies" sigs.k8s.io/kube-network-policies/cmd
)

# build_conformance VERSION: the suite, and the programs and files of its images.
build_conformance() (
  local images=$TOOLS/kubernetes-$1/images
  build_kubernetes "$1" e2e.test ginkgo test/images/{agnhost,nonewprivs} sample-apiserver
  cd "$TOOLS/go/kubernetes-$1" || exit
  [[ -d $images ]] || cp -R --no-preserve=mode "$(go list -mod=mod -m -f '{{.Dir}}' k8s.io/kubernetes)/test/images" "$images"
)

build_containerd() (
  local program
  go_module containerd "github.com/containerd/containerd/v2@v$1"
  for program in containerd containerd-shim-runc-v2 ctr; do
    go_build "$TOOLS/containerd/bin/$program" "github.com/containerd/containerd/v2/cmd/$program"
  done
)
