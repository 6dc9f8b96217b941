# shellcheck shell=bash
# What the scenarios share that run other projects' controllers. cert-manager can't be built here, so they do its work.

# declare_kind GROUP VERSION KIND: a CRD with no schema, with the labels that Cluster API needs.
declare_kind() {
  kubectl apply -f - >/dev/null <<END
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: ${3,,}s.$1, labels: {cluster.x-k8s.io/v1beta2: $2, clusterctl.cluster.x-k8s.io: ""}}
spec:
  group: $1
  scope: Namespaced
  names: {kind: $3, plural: ${3,,}s}
  versions: [{name: $2, served: true, storage: true, schema: {openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}}}]
END
  kubectl wait --for condition=Established "crd/${3,,}s.$1" >/dev/null
}

declare_cert_manager() {
  declare_kind cert-manager.io v1 Issuer
  declare_kind cert-manager.io v1 Certificate
}

# Gives every Certificate the same self-signed one, and has every webhook that asks for a CA trust it.
issue_webhook_certificates() {
  local names home secret
  names=$(kubectl get certificates.cert-manager.io --all-namespaces -o json | jq -r '["DNS:" + .items[].spec.dnsNames[]] | join(",")')
  openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=webhooks -addext "subjectAltName=$names" -keyout "$WORK/tls.key" -out "$WORK/tls.crt" 2>/dev/null
  kubectl get certificates.cert-manager.io --all-namespaces -o json | jq -r '.items[] | "\(.metadata.namespace) \(.spec.secretName)"' |
    while read -r home secret; do
      kubectl --namespace "$home" create secret generic "$secret" --from-file={ca,tls}.crt="$WORK/tls.crt" --from-file "$WORK/tls.key" >/dev/null
    done
  # shellcheck disable=SC2016 # for jq
  kubectl get crds,mutatingwebhookconfigurations,validatingwebhookconfigurations -o json | jq --arg bundle "$(base64 -w0 "$WORK/tls.crt")" '
    .items |= map(select(.metadata.annotations["cert-manager.io/inject-ca-from"]) | del(.metadata.resourceVersion)
      | (.webhooks[]?.clientConfig, (.spec.conversion.webhook // empty).clientConfig).caBundle = $bundle)' | kubectl replace -f - >/dev/null
}
