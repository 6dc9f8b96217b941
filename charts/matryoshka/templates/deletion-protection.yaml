{{- if .Values.deletionProtection.enabled }}
{{- range $kind := list "ControlPlane" "Etcd" (.Values.apis.devops | ternary "Cluster" "") | compact }}
{{- $group := eq $kind "Cluster" | ternary "devops.k8s.io" "matryoshka.onmetal.de" }}
{{- $plural := print (lower $kind) "s" }}
{{- range $resource := list $plural "namespaces" }}
{{- /* Deleting a namespace would delete the keys and the volumes, so its policy checks each resource in it as a parameter. */}}
{{- $isNamespace := eq $resource "namespaces" }}
{{- $name := print (include "matryoshka.globalName" $ | replace ":" ".") ".protect-" $resource ((and $isNamespace (ne $kind "ControlPlane")) | ternary (print "-of-" $plural) "") }}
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
  paramKind: {apiVersion: {{ $group }}/{{ eq $kind "Cluster" | ternary "v1" "v1alpha1" }}, kind: {{ $kind }}}
  {{- end }}
  matchConstraints:
    {{- include "matryoshka.matchDefaults" $ | nindent 4 }}
    namespaceSelector: {}
    resourceRules:
    - {apiGroups: [{{ $isNamespace | ternary "" $group | quote }}], apiVersions: ["*"], operations: [DELETE], scope: "*", resources: [{{ $resource }}]}
  validations:
  - expression: "{{ $object }}.metadata.?annotations[?'matryoshka.onmetal.de/protected'].orValue('false') == 'false'"
    reason: Forbidden
    messageExpression: >-
      '{{ $kind }} ' + string({{ $object }}.metadata.name) + ' is protected. First remove its annotation matryoshka.onmetal.de/protected'
  {{- if eq $kind "Etcd" }}
  - expression: >-
      !{{ $object }}.?status.?usedBy.hasValue() || {{ $object }}.metadata.?annotations[?'matryoshka.onmetal.de/protected'].hasValue()
      || has(oldObject.metadata.deletionTimestamp){{ if not $isNamespace }} || has(namespaceObject.metadata.deletionTimestamp){{ end }}
    reason: Forbidden
    messageExpression: >-
      'Etcd ' + string({{ $object }}.metadata.name) + ' holds the data of a control plane in namespace ' + string({{ $object }}.status.usedBy)
      + '. To delete it anyway, set its annotation matryoshka.onmetal.de/protected to false'
  {{- end }}
  {{- if eq $resource "controlplanes" }}
  # After a change to Retain, the volumes and the keys keep their owner references until the operator removes them.
  - expression: >-
      oldObject.?status.?appliedDeletionPolicy.orValue('Retain') != 'Delete' || variables.wantedPolicy == 'Delete'
      || oldObject.metadata.?annotations[?'matryoshka.onmetal.de/purge'].orValue('') == oldObject.metadata.uid
      || has(oldObject.metadata.deletionTimestamp) || has(namespaceObject.metadata.deletionTimestamp)
    reason: Forbidden
    messageExpression: >-
      'ControlPlane ' + string(oldObject.metadata.name) + ' would still lose its data, because the operator has not yet applied
      deletionPolicy Retain. Try again when status.appliedDeletionPolicy is Retain, or run matryoshka delete --purge to lose the data'
  variables:
  - name: classPolicy
    expression: oldObject.?status.?platform.?defaults.?deletionPolicy.orValue('Retain')
  - name: isLocked
    expression: >-
      'deletionPolicy' in oldObject.?status.?platform.?locked.orValue([])
      && !('deletionPolicy' in oldObject.?status.?platform.?exempt.orValue([]))
  - name: wantedPolicy
    expression: "variables.isLocked ? variables.classPolicy : oldObject.spec.?deletionPolicy.orValue(variables.classPolicy)"
  {{- end }}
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
{{- $name := print (include "matryoshka.globalName" . | replace ":" ".") ".protect-root-keys" }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ $name | quote }}
  labels: {{- include "matryoshka.labels" . | nindent 4 }}
  annotations: {helm.sh/resource-policy: keep}
spec:
  # With Fail, no Secret could be deleted once the CRD is gone.
  failurePolicy: Ignore
  paramKind: {apiVersion: matryoshka.onmetal.de/v1alpha1, kind: ControlPlane}
  matchConstraints:
    {{- include "matryoshka.matchDefaults" . | nindent 4 }}
    namespaceSelector: {}
    resourceRules:
    - {apiGroups: [""], apiVersions: ["*"], operations: [DELETE], scope: "*", resources: [secrets]}
  validations:
  # `clusterctl move` pauses a control plane, and then deletes its Secrets first.
  - expression: >-
      !(oldObject.metadata.name in params.?status.?rootSecrets.orValue([]))
      || has(params.metadata.deletionTimestamp) || has(namespaceObject.metadata.deletionTimestamp)
      || params.status.?conditions.orValue([]).exists(c, c.type == 'Suspended' && c.status == 'True')
    reason: Forbidden
    messageExpression: >-
      'Secret ' + string(oldObject.metadata.name) + ' holds a root key of ControlPlane ' + string(params.metadata.name)
      + ', whose data and clients depend on it. To replace the key, run matryoshka rotate. To delete it anyway, first set spec.suspend'
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ $name | quote }}
  labels: {{- include "matryoshka.labels" . | nindent 4 }}
  annotations: {helm.sh/resource-policy: keep}
spec:
  policyName: {{ $name | quote }}
  validationActions: [Deny]
  paramRef: {selector: {}, parameterNotFoundAction: Allow}
{{- end }}
