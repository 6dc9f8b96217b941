{{- if .Values.rbac.aggregate }}
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ include "matryoshka.globalName" . }}:view
  labels:
    {{- include "matryoshka.labels" . | nindent 4 }}
    rbac.authorization.k8s.io/aggregate-to-view: "true"
rules:
- apiGroups: [matryoshka.onmetal.de]
  resources: {{ include "matryoshka.resources" (list . "") }}
  verbs: [get, list, watch]
- apiGroups: [matryoshka.onmetal.de]
  resources: [controlplanes/scale, nodedeployments/scale, kubeapiservers/scale, kubecontrollermanagers/scale, kubeschedulers/scale]
  verbs: [get]
- apiGroups: [matryoshka.onmetal.de]
  resources: {{ include "matryoshka.resources" (list . "/status") }}
  verbs: [get]
# Clusters, Machines and EtcdadmConfigs are left out, because they may hold passwords and view may not read Secrets.
---
# Whoever may write these kinds can run pods and read Secrets in that namespace, which edit and admin already can.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ include "matryoshka.globalName" . }}:edit
  labels:
    {{- include "matryoshka.labels" . | nindent 4 }}
    rbac.authorization.k8s.io/aggregate-to-edit: "true"
    rbac.authorization.k8s.io/aggregate-to-admin: "true"
rules:
- apiGroups: [matryoshka.onmetal.de]
  resources: {{ include "matryoshka.resources" (list . "") }}
  verbs: [get, list, watch, create, update, patch, delete, deletecollection]
- apiGroups: [matryoshka.onmetal.de]
  resources: [controlplanes/scale, nodedeployments/scale, kubeapiservers/scale, kubecontrollermanagers/scale, kubeschedulers/scale]
  verbs: [get, update, patch]
# Other kinds of this role already use any Secret and dial any host.
- {apiGroups: [matryoshka.onmetal.de], resources: [privileges], resourceNames: [secrets, network], verbs: [use]}
{{- if .Values.apis.devops }}
- apiGroups: [devops.k8s.io]
  resources: [clusters, machines, clustercredentials]
  verbs: [get, list, watch, create, update, patch, delete, deletecollection]
{{- end }}
{{- if .Values.apis.etcdadm }}
- apiGroups: [bootstrap.cluster.x-k8s.io]
  resources: [etcdadmconfigs]
  verbs: [get, list, watch, create, update, patch, delete, deletecollection]
{{- end }}
{{- end }}
{{- with include "matryoshka.tenantRole" . }}
---
# The operator adds the right to read each kubeconfig, for the subjects of this role's RoleBindings.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ . | quote }}
  labels: {{- include "matryoshka.labels" $ | nindent 4 }}
rules:
- apiGroups: [matryoshka.onmetal.de]
  resources: [controlplanes, backups, controlplaneoperations]
  verbs: [get, list, watch, create, update, patch, delete, deletecollection]
- {apiGroups: [matryoshka.onmetal.de], resources: [controlplanes/scale], verbs: [get, update, patch]}
# The commands show a control plane's parts, and connect through a port-forward.
- apiGroups: [matryoshka.onmetal.de]
  resources: {{ include "matryoshka.resources" (list $ "") }}
  verbs: [get, list, watch]
- {apiGroups: [""], resources: [pods, services, configmaps, persistentvolumeclaims, events], verbs: [get, list, watch]}
- {apiGroups: [""], resources: [pods/portforward], verbs: [get, create]}
{{- end }}
