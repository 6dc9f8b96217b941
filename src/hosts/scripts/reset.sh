# Removes the host from its cluster and undoes the operator's changes. Installed packages stay.

remove_containers() {
  local task
  for task in $(ctr -n k8s.io tasks list -q); do ctr -n k8s.io tasks delete --force "$task"; done
  ctr -n k8s.io containers list -q | xargs -r ctr -n k8s.io containers delete
}

archive() {
  local name=/var/backups/matryoshka/control-plane
  # Stop etcd first, or the copy may be inconsistent.
  systemctl stop kubelet
  ctr -n k8s.io tasks list -q | xargs -r -n 1 ctr -n k8s.io tasks kill --all --signal KILL || true
  install -d -m 700 "${name%/*}"
  flock "$data_directory/member/snap/db" tar -C / -czf $name.part "${data_directory#/}/member" etc/kubernetes/pki
  sync $name.part
  mv $name.part "$name-$(date -u +%Y%m%dT%H%M%S).tar.gz"
}

leave() {
  local tables link
  [[ $keeps_copy != true || -z $data_directory || ! -e $data_directory/member/snap/db ]] || archive
  PATH=$(printf '%s:' /opt/matryoshka/*/bin)$PATH kubeadm reset --force --cri-socket unix:///run/containerd/containerd.sock \
    --skip-phases remove-etcd-member --kubeconfig /dev/null
  [[ -z $data_directory ]] || rm -rf --one-file-system "$data_directory/member"
  rmdir "$data_directory" 2>/dev/null || true
  remove_containers || true
  for tables in iptables ip6tables; do
    $tables-save | grep -vE 'KUBE-|CNI-|FLANNEL' | $tables-restore || true
  done
  for link in cni0 flannel.1 flannel-v6.1 kube-ipvs0; do ip link delete $link 2>/dev/null || true; done
  rm -rf --one-file-system /etc/kubernetes /var/lib/{kubelet,cni} /var/log/{pods,containers} /etc/cni/net.d/10-flannel.conflist
}

step() {
  local path kept
  [[ ! -e $STATE/version && ! -e $STATE/joining ]] || leave
  rm -f "$STATE/version" "$STATE/joining"
  ! is_tracked /etc/systemd/system/kubelet.service.d/90-matryoshka.conf || systemctl disable --now kubelet || true
  ! is_tracked /etc/systemd/system/containerd.service || systemctl disable --now containerd || true
  while read -r path; do
    rm -rf --one-file-system -- "$path"
    [[ ! -e $STATE/before$path ]] || cp -a -- "$STATE/before$path" "$path"
  done <"$STATE/made"
  rmdir /etc/systemd/system/kubelet.service.d 2>/dev/null || true
  find /etc/containerd -type d -empty -delete 2>/dev/null || true
  if grep -q ' # matryoshka$' /etc/hosts; then
    kept=$(grep -v ' # matryoshka$' /etc/hosts)
    echo "$kept" >/etc/hosts
  fi
  systemctl daemon-reload
  [[ ! -e $STATE/containerd.toml ]] || systemctl try-restart containerd 2>/dev/null || true
  rm -rf "$STATE"
}
