{{- if .Values.rbac.aggregate }}
# Cluster API's manager role aggregates the roles that have this label.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ include "matryoshka.globalName" . }}:cluster-api
  labels:
    {{- include "matryoshka.labels" . | nindent 4 }}
    cluster.x-k8s.io/aggregate-to-manager: "true"
rules:
- apiGroups: [matryoshka.onmetal.de]
  resources: [controlplanes, controlplanetemplates]
  verbs: [get, list, watch, create, update, patch, delete]
# The manager copies templates, which the admission policy has checked when they were written.
- {apiGroups: [matryoshka.onmetal.de], resources: [privileges], verbs: [use]}
{{- end }}
