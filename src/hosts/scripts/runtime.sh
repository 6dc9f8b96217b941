# Installs containerd, runc and the CNI plugins, unless the host already has a usable version.

CONFIG=/etc/containerd/config.toml

# unpack URL CHECKSUM_URL DIRECTORY
unpack() {
  local file
  fetch "$1" "$2" "$STATE/archive"
  rm -rf "$STATE/unpacked"
  mkdir "$STATE/unpacked"
  tar -xzf "$STATE/archive" -C "$STATE/unpacked"
  # Install in reverse order, so that the file which is checked for (bridge, containerd) comes late.
  find "$STATE/unpacked" -type f -perm -u+x | sort -r | while read -r file; do put "$3/${file##*/}" 755 <"$file"; done
  rm -rf "$STATE/archive" "$STATE/unpacked"
}

install_programs() {
  local url
  if ! has runc; then
    fetch "$runc_source/v$runc_version/runc.$(architecture)" "$runc_source/v$runc_version/runc.sha256sum" "$STATE/archive"
    put /usr/local/sbin/runc 755 <"$STATE/archive"
  fi
  if [[ ! -x /opt/cni/bin/bridge ]]; then
    url=$cni_source/v$cni_version/cni-plugins-linux-$(architecture)-v$cni_version.tgz
    [[ -d /opt/cni ]] || track /opt/cni
    unpack "$url" "$url.sha256" /opt/cni/bin
  fi
  if needs_containerd; then
    url=$containerd_source/v$containerd_version/containerd-static-$containerd_version-linux-$(architecture).tar.gz
    [[ -d /var/lib/containerd ]] || track /var/lib/containerd
    # Removing this copy of its configuration makes the step restart containerd.
    rm -f "$STATE/containerd.toml"
    unpack "$url" "$url.sha256sum" /usr/local/bin
  fi
  if is_tracked /usr/local/bin/containerd || ! systemctl cat containerd >/dev/null 2>&1; then
    put /etc/systemd/system/containerd.service 644 <<END
[Unit]
After=network.target
[Service]
ExecStart=$(command -v containerd)
Type=notify
Delegate=yes
KillMode=process
Restart=always
RestartSec=2
TasksMax=infinity
LimitNOFILE=1048576
OOMScoreAdjust=-999
[Install]
WantedBy=multi-user.target
END
  fi
}

# A configuration with the systemd cgroup driver was written for Kubernetes, so it is left unchanged.
configure() {
  local pause is_confined=false
  if grep -qsE '^[^#]*SystemdCgroup *= *true' $CONFIG && ! grep -q '^# Written by matryoshka' $CONFIG; then
    ((${#files[@]} == 0)) || grep -q /etc/containerd/certs.d $CONFIG ||
      fail "registry.mirrors needs config_path = \"/etc/containerd/certs.d\" in the host's own $CONFIG"
    return
  fi
  pause=$(kubeadm config images list --kubernetes-version "$version" --image-repository "$registry" | grep /pause:)
  # In a system container, root may be unable to protect a process from the OOM killer.
  (echo -998 >/proc/self/oom_score_adj) 2>/dev/null || is_confined=true
  put $CONFIG 644 <<END
# Written by matryoshka. Without this line, the file is yours.
version = 2
disabled_plugins = ["io.containerd.internal.v1.opt"]
[plugins."io.containerd.grpc.v1.cri"]
  sandbox_image = "$pause"
  restrict_oom_score_adj = $is_confined
[plugins."io.containerd.grpc.v1.cri".registry]
  config_path = "/etc/containerd/certs.d"
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
  runtime_type = "io.containerd.runc.v2"
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc.options]
  SystemdCgroup = true
END
}

step() {
  local mirror
  install_programs
  configure
  while read -r mirror; do
    ! grep -qs '^# Written by matryoshka' "$mirror" || rm "$mirror"
  done < <(grep '^/etc/containerd/certs.d/' "$STATE/made")
  put_files
  systemctl daemon-reload
  systemctl enable --quiet --now containerd
  # Running containers survive a restart of containerd.
  is_same $CONFIG "$STATE/containerd.toml" || systemctl restart containerd
  cp $CONFIG "$STATE/containerd.toml"
}
