{{- if .Values.gateway.enabled }}
{{- $account := printf "system:serviceaccount:%s:%s" .Release.Namespace (include "matryoshka.gateway.name" .) }}
{{- $name := printf "%s.%s.leases" (include "matryoshka.gateway.name" .) .Release.Namespace }}
{{- /* RBAC can't limit a role to a prefix of names, and the operator's own Lease is in the same namespace. */}}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ $name | quote }}
  {{- include "matryoshka.gateway.metadata" (list . dict) | nindent 2 }}
spec:
  matchConstraints:
    {{- include "matryoshka.matchDefaults" . | nindent 4 }}
    namespaceSelector:
      matchLabels: {kubernetes.io/metadata.name: {{ .Release.Namespace | quote }}}
    resourceRules:
    - {apiGroups: [coordination.k8s.io], apiVersions: ["*"], operations: [CREATE, UPDATE, DELETE], scope: "*", resources: [leases]}
  matchConditions:
  - name: is-the-gateway
    expression: request.userInfo.username == '{{ $account }}'
  validations:
  - expression: request.name.startsWith('use.')
    reason: Forbidden
    message: The gateway may write only Leases whose names start with "use."
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ $name | quote }}
  {{- include "matryoshka.gateway.metadata" (list . dict) | nindent 2 }}
spec:
  policyName: {{ $name | quote }}
  validationActions: [Deny]
{{- end }}
