#!/bin/sh
# etcdadm signs a member's certificates for a year, and never renews them. etcd rereads them for each connection.
set -eu
cd /etc/etcd/pki
for name in server peer etcdctl-etcd-client apiserver-etcd-client; do
  if [ ! -e $name.crt ] || openssl x509 -in $name.crt -noout -checkend $((120 * 86400)); then continue; fi
  # OpenSSL 1.1 can't copy extensions, so they pass through a file.
  for extension in keyUsage extendedKeyUsage subjectAltName; do
    openssl x509 -in $name.crt -noout -ext $extension | sed -n "2{s/IP Address/IP/g; s/^ */$extension=/p}"
  done >extensions
  openssl x509 -in $name.crt -x509toreq -signkey $name.key |
    openssl x509 -req -CA ca.crt -CAkey ca.key -set_serial "0x$(openssl rand -hex 16)" -days 365 -extfile extensions -out renewed
  mv renewed $name.crt
  rm extensions
done
