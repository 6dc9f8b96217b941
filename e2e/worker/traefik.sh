# shellcheck shell=bash
# A real Traefik on the node, for Ingresses and TLSRoutes. It ends with the scenario.

TRAEFIK_PORT=8443

# The kinds that Traefik watches, with no schema, as the Gateway API's own CRDs aren't packaged anywhere that we install from.
gateway_api() {
  jq -n '{apiVersion: "v1", kind: "List", items: [
    {GatewayClass: "gatewayclasses", Gateway: "gateways", HTTPRoute: "httproutes", GRPCRoute: "grpcroutes", TLSRoute: "tlsroutes",
     ReferenceGrant: "referencegrants", BackendTLSPolicy: "backendtlspolicies"} | to_entries[] | {
    apiVersion: "apiextensions.k8s.io/v1", kind: "CustomResourceDefinition",
    metadata: {name: "\(.value).gateway.networking.k8s.io", annotations: {"api-approved.kubernetes.io": "unapproved"}},
    spec: {group: "gateway.networking.k8s.io", names: {kind: .key, plural: .value},
      scope: (if .key == "GatewayClass" then "Cluster" else "Namespaced" end),
      versions: [("v1", "v1beta1") | {name: ., served: true, storage: (. == "v1"), subresources: {status: {}},
        schema: {openAPIV3Schema: {type: "object", "x-kubernetes-preserve-unknown-fields": true}}}]}}]}'
}

start_traefik() {
  gateway_api | kubectl apply -f - >/dev/null
  cat >"$WORK/traefik.yaml" <<END
{apiVersion: networking.k8s.io/v1, kind: IngressClass, metadata: {name: nginx}, spec: {controller: k8s.io/ingress-nginx}}
---
{apiVersion: gateway.networking.k8s.io/v1, kind: GatewayClass, metadata: {name: traefik}, spec: {controllerName: traefik.io/gateway-controller}}
---
apiVersion: gateway.networking.k8s.io/v1
kind: Gateway
metadata: {name: traefik}
spec:
  gatewayClassName: traefik
  listeners:
  - {name: tls, protocol: TLS, port: $TRAEFIK_PORT, tls: {mode: Passthrough}, allowedRoutes: {namespaces: {from: Same}}}
END
  eventually host apply -f "$WORK/traefik.yaml"
  "$TOOLS/traefik/bin/traefik" --global.checkNewVersion=false --global.sendAnonymousUsage=false --log.level=INFO \
    "--entryPoints.tls.address=:$TRAEFIK_PORT" --providers.kubernetesGateway --providers.kubernetesIngressNGINX \
    >"$MATRYOSHKA_CACHE/clusters/$CLUSTER/logs/traefik.log" 2>&1 &
  wait_for 60 prints '*True*' field gateway/traefik '.status.conditions[*].status'
}
