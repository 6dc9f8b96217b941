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
# The operator records that a root key exists or a host has failed, adds finalizers, and sets Cluster API's endpoint.
- apiGroups: [matryoshka.onmetal.de]
  resources: [kubecertificates, sshhosts, nodedeployments, controlplanes]
  verbs: [patch]
- apiGroups: [cluster.x-k8s.io]
  resources: [clusters]
  verbs: [get]
# The child resources of a ControlPlane, its backups and its operations.
- apiGroups: [matryoshka.onmetal.de]
  resources: [etcds, kubeapiservers, kubecontrollermanagers, kubeschedulers, kubeconfigs, backups, controlplaneoperations]
  verbs: [create, patch, delete]
- apiGroups: [matryoshka.onmetal.de]
  resources: {{ include "matryoshka.resources" (list . "/status") }}
  verbs: [patch]
{{- if not $namespaces }}
- apiGroups: [matryoshka.onmetal.de]
  resources: [controlplaneclasses/status]
  verbs: [patch]
# The operator finds out whether an etcd member or an API server can move to another node, and refuses to log in to a
# node of the host cluster.
- apiGroups: [""]
  resources: [nodes]
  verbs: [list]
- apiGroups: [storage.k8s.io]
  resources: [storageclasses]
  verbs: [list]
{{- end }}
# The OwnerReferencesPermissionEnforcement admission plugin requires this, and delete on the owned objects.
- apiGroups: [matryoshka.onmetal.de]
  resources: {{ include "matryoshka.resources" (list . "/finalizers") }}
  verbs: [update]
{{- if .Values.apis.devops }}
# A Cluster creates a ControlPlane or Machines. The operator puts finalizers and annotations on Clusters and Machines.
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
# The operator lists these to find the workloads of a NodeGroup.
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
# The host's garbage collector can miss the ReplicaSets of a Deployment that was deleted and created again.
- apiGroups: [apps]
  resources: [replicasets]
  verbs: [list, delete]
- apiGroups: [""]
  resources: [secrets, configmaps, services]
  verbs: [get, list, watch, create, patch, delete]
- apiGroups: [policy]
  resources: [poddisruptionbudgets]
  verbs: [get, list, watch, create, patch, delete]
- apiGroups: [networking.k8s.io]
  resources: [ingresses]
  verbs: [get, create, patch, delete]
{{- if include "matryoshka.hasNetworkPolicies" . }}
- apiGroups: [networking.k8s.io]
  resources: [networkpolicies]
  verbs: [get, list, watch, create, patch, delete]
{{- end }}
{{- if include "matryoshka.tenantRole" . }}
# The operator lets the holders of the tenant role read each kubeconfig. Kubernetes lets it grant only what it has.
- apiGroups: [rbac.authorization.k8s.io]
  resources: [roles, rolebindings]
  verbs: [get, list, watch, create, patch, delete]
{{- end }}
- apiGroups: [gateway.networking.k8s.io]
  resources: [tlsroutes]
  verbs: [get, create, patch, delete]
# The operator diagnoses pods, restarts etcd members one by one, manages their volumes, and runs backup and restore
# jobs.
- apiGroups: [""]
  resources: [pods, persistentvolumeclaims]
  verbs: [get, list, watch, create, patch, delete]
# A replica that moves to another node is evicted, so that its disruption budget holds during a drain.
- apiGroups: [""]
  resources: [pods/eviction]
  verbs: [create]
- apiGroups: [""]
  resources: [events]
  verbs: [list, create]
# A backup in the platform's store belongs to the UID of its namespace.
- apiGroups: [""]
  resources: [namespaces]
  verbs: [get]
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
# Tenants must be able to list the classes to choose one.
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
  resourceNames: {{ include "matryoshka.leases" . }}
  verbs: [get, update]
# A standby takes over from a leader whose pod is gone.
- apiGroups: [""]
  resources: [pods]
  verbs: [get]
{{- if $namespaces }}
# ConfigMaps list what a deletion couldn't clean up.
- {apiGroups: [""], resources: [configmaps], verbs: [create, patch]}
{{- end }}
{{- if .Values.gateway.enabled }}
# The gateway records in Leases which tenants have connections.
- apiGroups: [coordination.k8s.io]
  resources: [leases]
  verbs: [list, watch]
{{- end }}
{{- if and (include "matryoshka.store.enabled" .) $namespaces }}
{{- $store := include "matryoshka.store.name" . }}
# The operator creates the backup store's Secrets, and reads the ConfigMaps that give access to a backup.
- {apiGroups: [""], resources: [secrets], verbs: [create]}
- {apiGroups: [""], resources: [secrets], resourceNames: ["{{ $store }}-key", "{{ $store }}-tls"], verbs: [get]}
- {apiGroups: [""], resources: [services], resourceNames: [{{ $store | quote }}], verbs: [get]}
- {apiGroups: [""], resources: [configmaps, namespaces], verbs: [get]}
{{- end }}
{{- if and .Values.gateway.enabled $namespaces }}
# ConfigMaps hold the claims on hostnames, and the Service has the gateway's address.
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
---
# `matryoshka status` reads the Lease, to tell whether an operator still keeps the status current.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $name }}-lease-reader
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "matryoshka.labels" . | nindent 4 }}
rules:
- {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: {{ include "matryoshka.leases" . }}, verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ $name }}-lease-reader
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "matryoshka.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}-lease-reader}
subjects:
- {kind: Group, apiGroup: rbac.authorization.k8s.io, name: "system:authenticated"}
