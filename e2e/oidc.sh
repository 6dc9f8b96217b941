# shellcheck shell=bash
# An OpenID Connect provider's files and tokens, for the issuer in ISSUER.

url_safe() { basenc --base64url -w0 | tr -d =; }

# make_provider SUBJECT_ALT_NAME: writes its certificate and the documents that it serves to $WORK/provider.
make_provider() (
  mkdir -p "$WORK/provider/.well-known"
  cd "$WORK/provider" || exit
  openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=provider -addext "subjectAltName=$1" -keyout tls.key -out tls.crt 2>/dev/null
  openssl genrsa -out ../signing.key 2048
  jq -n --arg n "$(openssl rsa -in ../signing.key -noout -modulus | cut -d= -f2 | basenc --base16 -d | url_safe)" \
    '{keys: [{kty: "RSA", alg: "RS256", use: "sig", e: "AQAB", $n}]}' >keys
  jq -n --arg issuer "$ISSUER" '{$issuer, jwks_uri: "\($issuer)/keys"}' >.well-known/openid-configuration
)

# token CLAIMS: as jq writes an object.
token() {
  local signed
  signed=$(printf '{"alg":"RS256"}' | url_safe).$(jq -cjn --arg iss "$ISSUER" "{\$iss, aud: \"kubectl\", exp: (now + 600 | floor)} + $1" | url_safe)
  echo "$signed.$(printf %s "$signed" | openssl dgst -sha256 -sign "$WORK/signing.key" | url_safe)"
}

# whoami KUBECTL_ARGUMENT...
whoami() { kubectl "$@" auth whoami -o 'jsonpath={.status.userInfo.username} {.status.userInfo.groups[*]}'; }

# as_token TOKEN: whom the control plane on the node port takes its holder for. Its CA is $WORK/ca.crt.
as_token() { whoami --kubeconfig /dev/null --server "https://$NODE_IP:30443" --certificate-authority "$WORK/ca.crt" --token "$1"; }

bearer() { as_token "$(token "$1")"; }
