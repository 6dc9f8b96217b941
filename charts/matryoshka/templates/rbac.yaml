{{- $name := include "matryoshka.name" . }}
{{- $namespaces := include "matryoshka.namespaces" . }}
{{- $scope := empty $namespaces | ternary "ClusterRole" "Role" }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $name | quote }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "matryoshka.labels" . | nindent 4 }}
{{- range $namespace := splitList "," $namespaces }}
{{- with $ }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $scope }}
metadata:
  name: {{ include "matryoshka.globalName" . | quote }}
  {{- with $namespace }}
  namespace: {{ . | quote }}
  {{- end }}
  labels: {{- include "matryoshka.labels" . | nindent 4 }}
rules:
- apiGroups: [matryoshka.onmetal.de]
  resources: {{ include "matryoshka.resources" (list . "") }}
  verbs: [get, list, watch]
# To note that a root exists or that a host failed, to hold a pool with a finalizer, and to tell Cluster API an endpoint.
- apiGroups: [matryoshka.onmetal.de]
  resources: [kubecertificates, sshhosts, nodedeployments, controlplanes]
  verbs: [patch]
- apiGroups: [cluster.x-k8s.io]
  resources: [clusters]
  verbs: [get]
# The parts of a ControlPlane, its backups and its operations.
- apiGroups: [matryoshka.onmetal.de]
  resources: [etcds, kubeapiservers, kubecontrollermanagers, kubeschedulers, kubeconfigs, backups, controlplaneoperations]
  verbs: [create, patch, delete]
- apiGroups: [matryoshka.onmetal.de]
  resources: {{ include "matryoshka.resources" (list . "/status") }}
  verbs: [patch]
# Hosts that enforce the permissions of owner references ask for this, and for delete on what is owned.
- apiGroups: [matryoshka.onmetal.de]
  resources: {{ include "matryoshka.resources" (list . "/finalizers") }}
  verbs: [update]
{{- if .Values.apis.devops }}
# A Cluster makes a ControlPlane, or Machines. The operator holds both kinds with a finalizer, and keeps notes on them.
- apiGroups: [matryoshka.onmetal.de]
  resources: [controlplanes]
  verbs: [create, delete]
- apiGroups: [devops.k8s.io]
  resources: [clusters, clusters/status, machines/status]
  verbs: [get, list, watch, patch]
- apiGroups: [devops.k8s.io]
  resources: [machines, clustercredentials]
  verbs: [get, list, watch, create, patch, delete]
- apiGroups: [devops.k8s.io]
  resources: [clusters/finalizers, machines/finalizers]
  verbs: [update]
{{- end }}
{{- if .Values.apis.etcdadm }}
- apiGroups: [bootstrap.cluster.x-k8s.io]
  resources: [etcdadmconfigs]
  verbs: [get, list, watch]
- apiGroups: [bootstrap.cluster.x-k8s.io]
  resources: [etcdadmconfigs/status]
  verbs: [patch]
- apiGroups: [bootstrap.cluster.x-k8s.io]
  resources: [etcdadmconfigs/finalizers]
  verbs: [update]
- apiGroups: [cluster.x-k8s.io]
  resources: [machines]
  verbs: [get]
{{- end }}
{{- if .Values.apis.sites }}
{{- if $namespaces }}{{ fail "apis.sites: Nodes are in no namespace, so it can't go with watchNamespace or watchNamespaces" }}{{ end }}
- apiGroups: [site.superedge.io]
  resources: [nodeunits]
  verbs: [get, list, watch, create, patch, delete]
- apiGroups: [site.superedge.io]
  resources: [nodegroups]
  verbs: [list, watch]
- apiGroups: [site.superedge.io]
  resources: [nodeunits/status, nodegroups/status]
  verbs: [patch]
- apiGroups: [site.superedge.io]
  resources: [nodegroups/finalizers]
  verbs: [update]
- apiGroups: [""]
  resources: [nodes]
  verbs: [list, watch, patch]
# For a group's workloads.
- apiGroups: [apps]
  resources: [replicasets, daemonsets]
  verbs: [list]
- apiGroups: [batch]
  resources: [jobs, cronjobs]
  verbs: [list]
{{- end }}
- apiGroups: [apps]
  resources: [deployments, statefulsets]
  verbs: [get, list, watch, create, patch, delete]
- apiGroups: [""]
  resources: [secrets, configmaps, services]
  verbs: [get, list, watch, create, patch, delete]
- apiGroups: [policy]
  resources: [poddisruptionbudgets]
  verbs: [get, list, watch, create, patch, delete]
- apiGroups: [networking.k8s.io]
  resources: [ingresses]
  verbs: [get, create, patch, delete]
{{- if .Values.networkPolicies.enabled }}
- apiGroups: [networking.k8s.io]
  resources: [networkpolicies]
  verbs: [get, list, watch, create, patch, delete]
{{- end }}
{{- if .Values.admissionPolicy.enabled }}
# The parts that it makes have flags and images. What a tenant asks for is checked on the outer resource.
- apiGroups: [matryoshka.onmetal.de]
  resources: [privileges]
  verbs: [use]
{{- end }}
- apiGroups: [gateway.networking.k8s.io]
  resources: [tlsroutes]
  verbs: [get, create, patch, delete]
# To say why a pod doesn't start, to restart etcd's members in turn, to keep their volumes, and to back up and restore.
- apiGroups: [""]
  resources: [pods, persistentvolumeclaims]
  verbs: [get, list, watch, create, patch, delete]
- apiGroups: [""]
  resources: [events]
  verbs: [list, create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $scope }}Binding
metadata:
  name: {{ include "matryoshka.globalName" . | quote }}
  {{- with $namespace }}
  namespace: {{ . | quote }}
  {{- end }}
  labels: {{- include "matryoshka.labels" . | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: {{ $scope }}
  name: {{ include "matryoshka.globalName" . | quote }}
subjects:
- {kind: ServiceAccount, name: {{ $name | quote }}, namespace: {{ .Release.Namespace | quote }}}
{{- end }}
{{- end }}
{{- if not (has "-controlplaneclass" .Values.controllers) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ include "matryoshka.globalName" . }}:classes
  labels: {{- include "matryoshka.labels" . | nindent 4 }}
rules:
- {apiGroups: [matryoshka.onmetal.de], resources: [controlplaneclasses], verbs: [get, list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ include "matryoshka.globalName" . }}:classes
  labels: {{- include "matryoshka.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: "{{ include "matryoshka.globalName" . }}:classes"}
subjects:
- {kind: ServiceAccount, name: {{ $name | quote }}, namespace: {{ .Release.Namespace | quote }}}
{{- if .Values.rbac.aggregate }}
# So that tenants can choose one.
- {kind: Group, apiGroup: rbac.authorization.k8s.io, name: "system:authenticated"}
{{- end }}
{{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $name }}-lease
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "matryoshka.labels" . | nindent 4 }}
rules:
- apiGroups: [coordination.k8s.io]
  resources: [leases]
  verbs: [create]
- apiGroups: [coordination.k8s.io]
  resources: [leases]
  resourceNames:
  {{- range $shard := prepend (.Values.shards | default list) "" }}
  - {{ print (empty $shard | ternary "" (print $shard ".shard.")) (include "matryoshka.lease" $) | quote }}
  {{- end }}
  verbs: [get, update]
# A standby takes over from a leader whose pod is gone.
- apiGroups: [""]
  resources: [pods]
  verbs: [get]
{{- if .Values.gateway.enabled }}
# The gateway's notes of which tenants are in use.
- apiGroups: [coordination.k8s.io]
  resources: [leases]
  verbs: [list, watch]
{{- end }}
{{- if and .Values.gateway.enabled $namespaces }}
# The claims on hostnames, and the gateway's address.
- apiGroups: [""]
  resources: [configmaps]
  verbs: [get, create, delete]
- apiGroups: [""]
  resources: [services]
  resourceNames: [{{ include "matryoshka.gateway.name" . | quote }}]
  verbs: [get]
{{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ $name }}-lease
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "matryoshka.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}-lease}
subjects:
- {kind: ServiceAccount, name: {{ $name | quote }}, namespace: {{ .Release.Namespace | quote }}}
