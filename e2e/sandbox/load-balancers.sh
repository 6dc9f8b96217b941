# shellcheck shell=bash
# Serves Services of type LoadBalancer as a cloud does: a TCP proxy with an address of its own, in front of the node ports.
# With the annotation sandbox.test/hostname, the Service's status has only that name, as on AWS.

# shellcheck disable=SC2016 # jq expands it
BALANCED_SERVICE='.type as $event | .object | [.metadata.uid, $event != "DELETED" and .spec.type == "LoadBalancer",
  .metadata.namespace, .metadata.name, .metadata.annotations["sandbox.test/hostname"] // "-",
  ([.spec.ports[]? | "\(.port):\(.nodePort)"] | join(" "))] | join(" ")'

serve_load_balancers() {
  local uid is_balanced namespace name hostname ports state address port ingress
  mkdir -p /run/load-balancers
  while read -r uid is_balanced namespace name hostname ports; do
    state=/run/load-balancers/$uid
    if [[ $is_balanced == false ]]; then
      [[ ! -s $state.pids ]] || { xargs kill <"$state.pids" || true; rm "$state.pids"; }
      continue
    fi
    [[ ! -s $state.pids ]] || continue
    [[ -s $state.address ]] || echo "10.250.0.$((200 + $(find /run/load-balancers -name '*.address' -size +0 | wc -l)))" >"$state.address"
    address=$(<"$state.address")
    ip address replace "$address/32" dev lan0
    for port in $ports; do
      socat "TCP-LISTEN:${port%:*},bind=$address,fork,reuseaddr,backlog=512" "TCP:$NODE_IP:${port#*:}" </dev/null &
      echo $! >>"$state.pids"
    done
    ingress="{ip: $address, ipMode: Proxy}"
    if [[ $hostname != - ]]; then
      echo "$address $hostname" >>/etc/hosts
      ingress="{hostname: $hostname}"
    fi
    kubectl -n "$namespace" patch service "$name" --subresource status --patch "status: {loadBalancer: {ingress: [$ingress]}}"
  done < <(kubectl get services -A --watch --output-watch-events -o json | jq -r --unbuffered "$BALANCED_SERVICE")
}
