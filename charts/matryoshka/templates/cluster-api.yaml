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
{{- /* `helm upgrade --reuse-values` lacks this value, so it has its default here too. */}}
{{- with dig "bootstrapProviders" (list "capi-kubeadm-bootstrap-system/capi-kubeadm-bootstrap-manager") .Values.rbac }}
---
# A bootstrap provider reads the control plane for each join, and its role aggregates no other.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ include "matryoshka.globalName" $ }}:cluster-api-bootstrap
  labels: {{- include "matryoshka.labels" $ | nindent 4 }}
rules:
- {apiGroups: [matryoshka.onmetal.de], resources: [controlplanes], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ include "matryoshka.globalName" $ }}:cluster-api-bootstrap
  labels: {{- include "matryoshka.labels" $ | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: {{ include "matryoshka.globalName" $ }}:cluster-api-bootstrap
# These are users, because clusterctl would move a ServiceAccount subject into our own namespace.
subjects:
{{- range . }}
- {apiGroup: rbac.authorization.k8s.io, kind: User, name: {{ print "system:serviceaccount:" (replace "/" ":" .) | quote }}}
{{- end }}
{{- end }}
{{- end }}
