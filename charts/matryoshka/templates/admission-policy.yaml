{{- /*
Returns the fields that the policy checks, as a CEL list of {at, key, value}. Takes "object" or "oldObject". It reads the
variable `objectSpec` or `oldObjectSpec`, which must come first and holds the spec of a ControlPlane or of a child kind.
*/}}
{{- define "matryoshka.admission.fields" -}}
{{- $spec := printf "variables.%sSpec" . }}
{{- $scopes := list (list "" (printf "variables.%sCluster" .)) (list "expose." (print $spec ".?expose.orValue({})")) (list "pods." (print $spec ".?pods.orValue({})")) }}
{{- range $steps := list "addons" "audit" "backup" "backup.store" "etcd" "pki" "restoreFrom" "tunnel" }}
{{- $scopes = append $scopes (list (print $steps ".") (printf "%s.?%s.orValue({})" $spec (replace "." ".?" $steps))) }}
{{- end }}
{{- range $part := list "" "apiServer." "controllerManager." "scheduler." "etcd.managed." }}
{{- $paths := list "" "overlay.metadata." "overlay.spec." }}
{{- range $kind := list "apiServer" "controllerManager" "scheduler" "etcd" }}
{{- if or (empty $part) (hasPrefix $kind $part) }}{{ $paths = append $paths (printf "overlay.spec.%sContainer." $kind) }}{{ end }}
{{- end }}
{{- range $path := $paths }}
{{- $steps := print $part $path | trimSuffix "." }}
{{- $scopes = append $scopes (list (print $part $path) (empty $steps | ternary $spec (printf "%s.?%s.orValue({})" $spec (replace "." ".?" $steps)))) }}
{{- end }}
{{- end }}
{{- range $index, $scope := $scopes }}
{{ if $index }}+ {{ end }}[dyn({{ last $scope }})].map(s, type(s) == map ? s : {}).map(s, s.map(k, {'at': dyn('{{ first $scope }}'), 'key': dyn(k), 'value': dyn(s[k])}))[0]
{{- end }}
{{- end }}

{{- if .Values.admissionPolicy.enabled }}
{{- $name := include "matryoshka.globalName" . | replace ":" "." }}
{{- $plain := "['name', 'secret', 'configMap', 'emptyDir', 'downwardAPI', 'persistentVolumeClaim', 'projected']" }}
{{- $mounting := "['additionalContainers', 'additionalInitContainers', 'additionalVolumeMounts']" }}
{{- /* Each rule's fields, as a condition on the field `f`. */}}
{{- $rules := dict
  "host" (print "f.key in ['hostNetwork', 'hostPID', 'hostIPC', 'additionalVolumeDevices'] || (f.key == 'additionalPorts' && f.value.exists(p, has(p.hostPort))) || (f.key == 'additionalVolumes' && f.value.exists(v, v.exists(k, !(k in " $plain "))))")
  "privilege" "f.key in ['securityContext', 'shareProcessNamespace', 'runtimeClassName']"
  "service-account" "f.key in ['serviceAccountName', 'automountServiceAccountToken'] || (f.key == 'additionalVolumes' && f.value.exists(v, has(v.projected)))"
  "images" (print "f.key in ['image', 'images', 'imageRegistry', 'helperImage'] || f.key in " $mounting " || (f.key == 'additionalVolumes' && f.value.exists(v, !has(v.projected) && v.all(k, k in " $plain ")))")
  "flags" "f.key in ['extraArgs', 'removeArgs', 'configuration', 'additionalEnv', 'additionalEnvFrom', 'apiServerExtraArgs', 'controllerManagerExtraArgs', 'schedulerExtraArgs']"
  "placement" "f.key in ['nodeName', 'tolerations', 'schedulerName', 'priorityClassName', 'priority', 'preemptionPolicy']"
  "annotations" "f.key in ['annotations', 'finalizers']"
  "secrets" "f.key in ['caSecret', 'external', 'import', 'imagePullSecret', 'keySecret', 's3', 'webhook'] || (f.key == 'existing' && !has(f.value.store.platform))"
  "network" "f.key in ['directHosts', 'external', 's3', 'webhook', 'hostAliases', 'dnsConfig', 'dnsPolicy', 'adoptService'] || (f.at == 'tunnel.' && f.value == false) || (f.at == 'expose.' && f.key == 'type' && f.value in ['Ingress', 'TLSRoute'])"
}}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ $name | quote }}
  labels: {{- include "matryoshka.labels" . | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    {{- include "matryoshka.matchDefaults" . | nindent 4 }}
    namespaceSelector: {}
    resourceRules:
    - apiGroups: [matryoshka.onmetal.de]
      apiVersions: ["*"]
      operations: [CREATE, UPDATE]
      scope: "*"
      resources: [controlplanes, controlplanetemplates, backups, etcds, kubeapiservers, kubecontrollermanagers, kubeschedulers]
    {{- if .Values.apis.devops }}
    - {apiGroups: [devops.k8s.io], apiVersions: ["*"], operations: [CREATE, UPDATE], scope: "*", resources: [clusters]}
    {{- end }}
  # The operator sets flags and images on child resources. A tenant's input is checked on the parent resource.
  matchConditions:
  - name: is-not-the-operator
    expression: request.userInfo.username != 'system:serviceaccount:{{ .Release.Namespace }}:{{ include "matryoshka.name" . }}'
  variables:
  # Whoever may create pods can do all of this with a pod of their own.
  - name: mayCreatePods
    expression: authorizer.group('').resource('pods').namespace(request.namespace).check('create').allowed()
  {{- range $object := list "object" "oldObject" }}
  - name: {{ $object }}Whole
    expression: "dyn({{ $object }} == null ? dyn({}) : dyn({{ $object }}).?spec.orValue({}))"
  # A bare-metal Cluster runs nothing in the host cluster.
  - name: {{ $object }}Cluster
    expression: >-
      dyn(request.kind.kind == 'Cluster' && variables.{{ $object }}Whole.?clusterType.orValue('').lowerAscii() != 'baremetal'
      ? variables.{{ $object }}Whole : dyn({}))
  - name: {{ $object }}Spec
    expression: >-
      dyn(request.kind.kind == 'Cluster' ? dyn(variables.{{ $object }}Cluster.?controlPlane.orValue({}))
      : request.kind.kind == 'ControlPlaneTemplate' ? dyn(variables.{{ $object }}Whole.?template.?spec.orValue({}))
      : variables.{{ $object }}Whole)
  - name: {{ $object }}Fields
    expression: >-
      {{- include "matryoshka.admission.fields" $object | trim | nindent 6 }}
  {{- end }}
  # Only new values are checked: an existing value may stay, and any field may be removed, or turned off unless it is the tunnel.
  # Emptying `directHosts` is checked too, because beside some flags it lets the API server dial every host.
  - name: asked
    expression: >-
      variables.objectFields.filter(f, !(f in variables.oldObjectFields) && f.value != null && (f.value != false || f.at == 'tunnel.')
      && (f.key in ['securityContext', 'directHosts'] || (f.value != [] && f.value != {})))
      + variables.oldObjectFields.filter(f, f.key == 'directHosts' && !variables.objectFields.exists(g, g.key == f.key))
  validations:
  {{- range $rule, $condition := $rules }}
  - expression: >-
      {{ has $rule $.Values.admissionPolicy.allowed }} || !variables.asked.exists(f, {{ $condition }}) || variables.mayCreatePods
      || authorizer.group('matryoshka.onmetal.de').resource('privileges').namespace(request.namespace).name('{{ $rule }}').check('use').allowed()
    reason: Forbidden
    message: the rule "{{ $rule }}" reserves a field of this resource for the platform
    messageExpression: >-
      'the rule "{{ $rule }}" reserves ' + variables.asked.filter(f, {{ $condition }}).map(f, string(f.at) + string(f.key)).join(', ')
      + ' for the platform. Remove it, or ask for the right to use privileges.matryoshka.onmetal.de/{{ $rule }}'
  {{- end }}
  - expression: >-
      {{ has "hold" .Values.admissionPolicy.allowed }} || !object.metadata.?annotations[?'matryoshka.onmetal.de/hold'].hasValue()
      || (oldObject != null && object.metadata.annotations[?'matryoshka.onmetal.de/hold'] == oldObject.metadata.?annotations[?'matryoshka.onmetal.de/hold'])
      || authorizer.group('matryoshka.onmetal.de').resource('privileges').namespace(request.namespace).name('hold').check('use').allowed()
    reason: Forbidden
    message: >-
      the rule "hold" reserves the annotation matryoshka.onmetal.de/hold for the platform.
      Remove it, or ask for the right to use privileges.matryoshka.onmetal.de/hold
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ $name | quote }}
  labels: {{- include "matryoshka.labels" . | nindent 4 }}
spec:
  policyName: {{ $name | quote }}
  validationActions: [Deny]
  {{- with include "matryoshka.namespaces" . }}
  matchResources:
    {{- include "matryoshka.matchDefaults" $ | nindent 4 }}
    namespaceSelector:
      matchExpressions: [{key: kubernetes.io/metadata.name, operator: In, values: {{ splitList "," . | toJson }}}]
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ include "matryoshka.globalName" . }}:privileged
  labels: {{- include "matryoshka.labels" . | nindent 4 }}
rules:
- {apiGroups: [matryoshka.onmetal.de], resources: [privileges], verbs: [use]}
{{- end }}
