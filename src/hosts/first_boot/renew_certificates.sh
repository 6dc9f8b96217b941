#!/bin/sh
# etcdadm signs a member's certificates for a year, and never renews them. etcd rereads them for each connection.
set -eu
cd /etc/etcd/pki
for file in server.crt peer.crt etcdctl-etcd-client.crt apiserver-etcd-client.crt; do
  if [ -e "$file" ] && ! openssl x509 -in "$file" -noout -checkend $((120 * 86400)); then
    openssl x509 -in "$file" -CA ca.crt -CAkey ca.key -set_serial "0x$(openssl rand -hex 16)" -days 365 -out "$file.new"
    mv "$file.new" "$file"
  fi
done
