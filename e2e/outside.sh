# shellcheck shell=bash
# Reaching tenants by hostname from outside the host, on the namespace cluster.

NODE_IP=10.250.0.1
GATEWAY_PORT=30445
DOMAIN=gateway.test

install_chart_with_gateway() {
  install_chart --set "gateway.enabled=true,gateway.domain=$DOMAIN,gateway.port=$GATEWAY_PORT" \
    --set "gateway.service.type=NodePort,gateway.service.nodePort=$GATEWAY_PORT"
}

# on_node FUNCTION ARGUMENT...: one of e2e/sandbox.
on_node() { "$REPO/e2e/sandbox/cluster.sh" e2e inside "$@"; }

# This /etc/hosts is the sandbox's own.
resolve_to_node() { grep -qxF "$NODE_IP $*" /etc/hosts || echo "$NODE_IP $*" >>/etc/hosts; }

# outside CONTROL_PLANE ARGUMENT...: kubectl through the endpoint, and no other way.
outside() {
  [[ -s $WORK/$1.conf ]] || secret_file "$1-kubeconfig" value >"$WORK/$1.conf"
  kubectl --kubeconfig "$WORK/$1.conf" --cache-dir "$WORK/cache" "${@:2}"
}
