# shellcheck shell=bash
# Certificates for the host clusters of the tests, written to the current directory.

new_key() { openssl ecparam -name prime256v1 -genkey -noout -out "$1.key"; }

new_roots() {
  new_key ca
  openssl req -x509 -key ca.key -subj /CN=ca -days 365 -out ca.crt
  new_key sa
}

# new_certificate FILE SUBJECT [SANS]
new_certificate() {
  new_key "$1"
  openssl req -x509 -key "$1.key" -subj "$2" -CA ca.crt -CAkey ca.key -days 365 -out "$1.crt" \
    -addext basicConstraints=critical,CA:FALSE -addext extendedKeyUsage=serverAuth,clientAuth \
    ${3:+-addext "subjectAltName=$3"} 2>>openssl.log
}

# new_kubeconfig FILE SUBJECT SERVER
new_kubeconfig() {
  new_certificate "$1" "$2"
  cat >"$1.conf" <<END
apiVersion: v1
kind: Config
current-context: host
contexts: [{name: host, context: {cluster: host, user: $1}}]
clusters: [{name: host, cluster: {server: "$3", certificate-authority: "$PWD/ca.crt"}}]
users: [{name: $1, user: {client-certificate: "$PWD/$1.crt", client-key: "$PWD/$1.key"}}]
END
}
