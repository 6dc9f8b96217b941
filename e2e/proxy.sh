# shellcheck shell=bash
# A site under a private CA, by a name that only a proxy can resolve.

PROXY_URL=http://10.250.0.1:3128
PRIVATE_SITE=https://private.test:8444

# start_private_site PORT: in front of this port of the node. Its CA is $WORK/site/ca.crt.
start_private_site() {
  mkdir "$WORK/site"
  (. "$REPO/scripts/pki.sh" && cd "$WORK/site" && new_roots && new_certificate site /CN=site DNS:private.test)
  resolve_to_node private.test
  socat "OPENSSL-LISTEN:${PRIVATE_SITE##*:},fork,reuseaddr,verify=0,cert=$WORK/site/site.crt,key=$WORK/site/site.key" "TCP:$NODE_IP:$1" 2>/dev/null &
  printf 'Listen %s\nPort %s\nLogLevel Connect\n' "$NODE_IP" "${PROXY_URL##*:}" >"$WORK/site/proxy.conf"
  tinyproxy -d -c "$WORK/site/proxy.conf" >"$WORK/site/proxy.log" 2>&1 &
  eventually curl --silent --output /dev/null --cacert "$WORK/site/ca.crt" --proxy $PROXY_URL $PRIVATE_SITE
}

# Beyond the one that showed it to be up.
expect_use_of_proxy() { (($(grep -c 'CONNECT private.test' "$WORK/site/proxy.log") > 2)) || die "the proxy wasn't used"; }
