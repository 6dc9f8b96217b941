# Adds the API's names to /etc/hosts, now and before each start of the kubelet, because cloud-init may rewrite that
# file in every boot.

NAMES=/etc/matryoshka-hosts
RESTORE_NAMES=/usr/local/sbin/matryoshka-hosts

step() {
  local line
  for line in "${lines[@]}"; do echo "$line # matryoshka"; done | put $NAMES 644
  # It edits /etc/hosts in place, because that may be a mount, and host-network pods copy it.
  put $RESTORE_NAMES 755 <<END
#!/bin/sh
kept=\$(grep -v ' # matryoshka\$' /etc/hosts)
{ echo "\$kept"; cat $NAMES; } >/etc/hosts
END
  printf '[Service]\nExecStartPre=-%s\n' $RESTORE_NAMES | put /etc/systemd/system/kubelet.service.d/80-matryoshka-hosts.conf 644
  $RESTORE_NAMES
  systemctl daemon-reload
}
