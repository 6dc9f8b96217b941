{{- if .Values.gateway.enabled }}
{{- $name := include "matryoshka.gateway.name" . }}
{{- $metadata := include "matryoshka.gateway.metadata" (list . dict) }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $name | quote }}
  namespace: {{ .Release.Namespace | quote }}
  {{- $metadata | nindent 2 }}
{{- /* The gateway reads the tenants' Services and the ConfigMaps that claim hostnames. It can't read Secrets. */}}
{{- range $resource, $namespaces := dict "services" (include "matryoshka.namespaces" .) "configmaps" .Release.Namespace }}
{{- range $namespace := splitList "," $namespaces }}
{{- $scope := empty $namespace | ternary "ClusterRole" "Role" }}
{{- $role := printf "%s:%s:%s" $name $.Release.Namespace $resource }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $scope }}
metadata:
  name: {{ $role | quote }}
  {{- with $namespace }}
  namespace: {{ . | quote }}
  {{- end }}
  {{- $metadata | nindent 2 }}
rules:
- {apiGroups: [""], resources: [{{ $resource }}], verbs: [list, watch]}
{{- if eq $resource "configmaps" }}
# The gateway records in Leases which tenants have connections.
- {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [list, create, patch, delete]}
{{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $scope }}Binding
metadata:
  name: {{ $role | quote }}
  {{- with $namespace }}
  namespace: {{ . | quote }}
  {{- end }}
  {{- $metadata | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ $scope }}, name: {{ $role | quote }}}
subjects:
- {kind: ServiceAccount, name: {{ $name | quote }}, namespace: {{ $.Release.Namespace | quote }}}
{{- end }}
{{- end }}
{{- end }}
