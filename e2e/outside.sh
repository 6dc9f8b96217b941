# shellcheck shell=bash
# Reaching tenants by hostname from outside the host, for a scenario that runs on the first node.

NODE_IP=10.250.0.1
GATEWAY_PORT=30445
DOMAIN=gateway.test

install_chart_with_gateway() {
  install_chart --set "gateway.enabled=true,gateway.domain=$DOMAIN,gateway.port=$GATEWAY_PORT" \
    --set "gateway.service.type=NodePort,gateway.service.nodePort=$GATEWAY_PORT"
}

# This /etc/hosts is not the machine's own.
resolve_to_node() { grep -qxF "$NODE_IP $*" /etc/hosts || echo "$NODE_IP $*" >>/etc/hosts; }

# outside CONTROL_PLANE ARGUMENT...: kubectl through the endpoint, and no other way.
outside() {
  [[ -s $WORK/$1.conf ]] || secret_file "$1-kubeconfig" value >"$WORK/$1.conf"
  kubectl --kubeconfig "$WORK/$1.conf" --cache-dir "$WORK/cache" "${@:2}"
}
