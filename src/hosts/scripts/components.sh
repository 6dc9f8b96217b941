# Installs the Kubernetes binaries. Each version has its own directory, so a download doesn't affect what is running.

# version_of PROGRAM PATH
version_of() {
  case $1 in
    kubelet) "$2" --version ;;
    kubeadm) "$2" version -o short ;;
    kubectl) "$2" version --client ;;
  esac 2>/dev/null | grep -om1 'v[0-9][^ +]*'
}

step() {
  local program present url
  track /opt/matryoshka
  mkdir -p "$bin"
  for program in "${programs[@]}"; do
    present=$(command -v "$program" || true)
    if [[ $present && $(version_of "$program" "$present") == "$version" ]]; then
      # Copy the binary, so that the package manager can't change the node's version.
      [[ $present -ef $bin/$program ]] || put "$bin/$program" 755 <"$present"
    else
      url=$source/$version/bin/linux/$(architecture)/$program
      fetch "$url" "$url.sha256" "$bin/download"
      chmod 755 "$bin/download"
      [[ $(version_of "$program" "$bin/download") == "$version" ]] || fail "$url is not $program $version for this host"
      mv "$bin/download" "$bin/$program"
    fi
  done
}
