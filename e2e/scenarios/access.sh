# shellcheck shell=bash
# Logging in with a provider's token or a short-lived certificate, the audit log, and breaking the glass.

. "$REPO/e2e/backups.sh"
. "$REPO/e2e/oidc.sh"
ISSUER=https://10.250.0.1:8444

prepare() {
  needs_node "its provider listens on the node"
  "$REPO/scripts/tools.sh" python
  load_control_plane_images "$KUBE_VERSION"
}

start_provider() {
  make_provider "IP:$NODE_IP"
  (cd "$WORK/provider" && exec python3 "$REPO/e2e/programs/provider.py" "$NODE_IP" "${ISSUER##*:}" 2>/dev/null) &
  eventually curl --silent --fail --cacert "$WORK/provider/tls.crt" $ISSUER/keys
}

logged() { host logs deployment/demo -c kube-apiserver | jq -Rr --arg user "$1" 'fromjson? | select(.user.username? == $user) | "\(.verb) \(.objectRef.resource)"'; }

posted() { jq -Rr --arg user "$1" 'split("\t") | .[0] as $header | .[1] | fromjson | .items[] | select(.user.username == $user) | "\($header) \(.level)"' "$WORK/provider/posted"; }

scenario() {
  install_chart
  restricted_namespace "$NAMESPACE"
  start_provider
  AUTHORITY=$(jq -Rs . "$WORK/provider/tls.crt")
  control_plane demo "version: $KUBE_VERSION, $NODE_PORT, audit: {}, authentication: {oidc: {issuerURL: '$ISSUER', clientID: kubectl,
    usernameClaim: name, requiredClaims: {team: blue}, certificateAuthority: $AUTHORITY}}"
  await_up_to_date demo
  secret_file demo-ca tls.crt >"$WORK/ca.crt"
  providers
  short_lived
}

providers() {
  step "a provider's token logs in with its user and groups, and the audit log has the request"
  local claims='{name: "user-1", groups: ["one", "two"], team: "blue"}' server
  eventually prints 'oidc:user-1 oidc:one oidc:two system:authenticated' bearer "$claims"
  expect_failure '*Unauthorized*' bearer "$claims + {team: \"red\"}"
  expect_failure '*Unauthorized*' bearer "$claims + {aud: \"another\"}"
  expect 'create selfsubjectreviews' logged oidc:user-1
  server=$(host logs deployment/demo -c kube-apiserver | jq -Rr 'fromjson? | select(.user.username? == "oidc:user-1").sourceIPs[0]')
  expect "* client=10.*" grep "alias=$server$" <(host logs deployment/demo -c matryoshka-sidecar)

  step "bad settings are named, and the server goes on"
  server=$(pods kubeapiserver-demo .metadata.uid)
  patch controlplane/demo 'spec: {authentication: {oidc: {issuerURL: "https://a.test?query"}}}'
  eventually prints 'InvalidSpec: spec.authentication.oidc.issuerURL: must be an https URL*' condition UpToDate controlplane/demo
  local structured="oidc: null, jwt: [{issuer: {url: '$ISSUER', audiences: [kubectl, other], certificateAuthority: $AUTHORITY},
    claimMappings: {username: {expression: EXPRESSION}, groups: {claim: groups, prefix: ''}}}]"
  patch controlplane/demo "spec: {authentication: {${structured/EXPRESSION/"'claims.name +'"}}}"
  eventually prints 'Crashing: *' condition UpToDate controlplane/demo
  expect '*claimMappings.username.expression*' condition UpToDate controlplane/demo
  expect 'Ready: *' readiness controlplane/demo
  expect "*$server*" pods kubeapiserver-demo .metadata.uid
  expect 'oidc:user-1 *' bearer "$claims"

  step "structured rules, and a webhook for the events"
  patch controlplane/demo "spec: {authentication: {${structured/EXPRESSION/"'claims.team + claims.name'"}},
    audit: {policy: {rules: [{level: Request, users: [blueuser-1]}]}, webhook: {url: '$ISSUER/events',
      certificateAuthoritySecret: {name: receiver}, tokenSecret: {name: receiver}}}}"
  eventually prints 'SecretMissing: API server: spec.audit.webhook.certificateAuthoritySecret: *' condition UpToDate controlplane/demo
  host create secret generic receiver --from-file "ca.crt=$WORK/provider/tls.crt" --from-literal token=$'token-of-the-receiver\n' >/dev/null
  await_up_to_date demo
  eventually prints 'blueuser-1 one two system:authenticated' bearer "$claims"
  eventually prints 'Bearer token-of-the-receiver Request*' posted blueuser-1
  patch controlplane/demo 'spec: {audit: null}'
  await_up_to_date demo
  eventually prints '' host get secrets -o name --field-selector metadata.name=demo-audit-kubeconfig
}

minutes_left() { sed -n 's/.*client-certificate-data: "\?\([^"]*\).*/\1/p' "$1" | base64 -d | openssl x509 -noout -enddate | cut -d= -f2 | date -f - +%s | jq '(. - now) / 60 | ceil'; }

short_lived() {
  step "a short-lived kubeconfig has the user, the groups and no more rights than they do"
  matryoshka kubeconfig demo --user 'user two' --group one --group two --ttl 15m >"$WORK/user.conf" 2>/dev/null
  expect 'user two one two system:authenticated' whoami --kubeconfig "$WORK/user.conf"
  expect 15 minutes_left "$WORK/user.conf"
  expect_failure '*Forbidden*' kubectl --kubeconfig "$WORK/user.conf" get secrets
  expect_failure '*use --break-glass*' matryoshka kubeconfig demo --user a --group system:masters

  step "with the operator down and the admin's binding deleted, the glass can be broken, by those who may read the CA"
  platform scale deployment/matryoshka --replicas 0 >/dev/null
  eventually prints '' platform get pods -l "$OPERATOR" -o name
  within demo delete clusterrolebinding matryoshka:cluster-admins --wait=false >/dev/null
  eventually fails_with '*Forbidden*' within demo get secrets
  host delete secret demo-kubeconfig >/dev/null
  matryoshka kubeconfig demo --break-glass >"$WORK/glass.conf" 2>/dev/null
  expect 'break-glass system:masters system:authenticated' whoami --kubeconfig "$WORK/glass.conf"
  expect 60 minutes_left "$WORK/glass.conf"
  expect '*yes' matryoshka connect demo --break-glass --port-forward -- kubectl auth can-i '*' '*'
  host create serviceaccount viewer >/dev/null
  host create rolebinding viewer --clusterrole view --serviceaccount "$NAMESPACE:viewer" >/dev/null
  as_account viewer
  expect_failure '*secrets "demo-ca" is forbidden*' matryoshka --kubeconfig "$WORK/viewer.conf" kubeconfig demo --break-glass
  platform scale deployment/matryoshka --replicas 1 >/dev/null
  eventually within demo get secrets
}
