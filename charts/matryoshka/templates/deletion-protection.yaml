{{- if .Values.deletionProtection.enabled }}
{{- range $resource := list "controlplanes" "namespaces" }}
{{- $name := print (include "matryoshka.globalName" $ | replace ":" ".") ".protect-" $resource }}
{{- /* Deleting a namespace would take the keys and the volumes, so there each of its ControlPlanes is a parameter. */}}
{{- $isNamespace := eq $resource "namespaces" }}
{{- $plane := $isNamespace | ternary "params" "oldObject" }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ $name | quote }}
  labels: {{- include "matryoshka.labels" $ | nindent 4 }}
  annotations: {helm.sh/resource-policy: keep}
spec:
  {{- if $isNamespace }}
  # Or no namespace could be deleted once the CRD is gone.
  failurePolicy: Ignore
  paramKind: {apiVersion: matryoshka.onmetal.de/v1alpha1, kind: ControlPlane}
  {{- end }}
  matchConstraints:
    {{- include "matryoshka.matchDefaults" $ | nindent 4 }}
    namespaceSelector: {}
    resourceRules:
    - {apiGroups: [{{ $isNamespace | ternary "" "matryoshka.onmetal.de" | quote }}], apiVersions: ["*"], operations: [DELETE], scope: "*", resources: [{{ $resource }}]}
  validations:
  - expression: "{{ $plane }}.metadata.?annotations[?'matryoshka.onmetal.de/protected'].orValue('false') == 'false'"
    reason: Forbidden
    messageExpression: >-
      'ControlPlane ' + string({{ $plane }}.metadata.name) + ' is protected. First remove its annotation matryoshka.onmetal.de/protected'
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
