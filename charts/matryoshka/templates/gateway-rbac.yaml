{{- if .Values.gateway.enabled }}
{{- $name := include "matryoshka.gateway.name" . }}
{{- $marks := include "matryoshka.gateway.marks" (list . dict) }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $name | quote }}
  namespace: {{ .Release.Namespace | quote }}
  {{- $marks | nindent 2 }}
{{- /* It reads the tenants' Services and the claims on hostnames, and no Secret. */}}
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
  {{- $marks | nindent 2 }}
rules:
- {apiGroups: [""], resources: [{{ $resource }}], verbs: [list, watch]}
{{- if eq $resource "configmaps" }}
# To note which tenants are in use.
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
  {{- $marks | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ $scope }}, name: {{ $role | quote }}}
subjects:
- {kind: ServiceAccount, name: {{ $name | quote }}, namespace: {{ $.Release.Namespace | quote }}}
{{- end }}
{{- end }}
{{- end }}
