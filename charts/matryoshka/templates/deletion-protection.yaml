{{- if .Values.deletionProtection.enabled }}
{{- range $kind := list "ControlPlane" "Etcd" }}
{{- $plural := print (lower $kind) "s" }}
{{- range $resource := list $plural "namespaces" }}
{{- /* Deleting a namespace would delete the keys and the volumes, so its policy checks each resource in it as a parameter. */}}
{{- $isNamespace := eq $resource "namespaces" }}
{{- $name := print (include "matryoshka.globalName" $ | replace ":" ".") ".protect-" $resource ((and $isNamespace (eq $kind "Etcd")) | ternary "-of-etcds" "") }}
{{- $object := $isNamespace | ternary "params" "oldObject" }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ $name | quote }}
  labels: {{- include "matryoshka.labels" $ | nindent 4 }}
  annotations: {helm.sh/resource-policy: keep}
spec:
  {{- if $isNamespace }}
  # With Fail, no namespace could be deleted once the CRD is gone.
  failurePolicy: Ignore
  paramKind: {apiVersion: matryoshka.onmetal.de/v1alpha1, kind: {{ $kind }}}
  {{- end }}
  matchConstraints:
    {{- include "matryoshka.matchDefaults" $ | nindent 4 }}
    namespaceSelector: {}
    resourceRules:
    - {apiGroups: [{{ $isNamespace | ternary "" "matryoshka.onmetal.de" | quote }}], apiVersions: ["*"], operations: [DELETE], scope: "*", resources: [{{ $resource }}]}
  validations:
  - expression: "{{ $object }}.metadata.?annotations[?'matryoshka.onmetal.de/protected'].orValue('false') == 'false'"
    reason: Forbidden
    messageExpression: >-
      '{{ $kind }} ' + string({{ $object }}.metadata.name) + ' is protected. First remove its annotation matryoshka.onmetal.de/protected'
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ $name | quote }}
  labels: {{- include "matryoshka.labels" $ | nindent 4 }}
  annotations: {helm.sh/resource-policy: keep}
spec:
  policyName: {{ $name | quote }}
  validationActions: [Deny]
  {{- if $isNamespace }}
  paramRef: {selector: {}, parameterNotFoundAction: Allow}
  {{- end }}
{{- end }}
{{- end }}
{{- end }}
