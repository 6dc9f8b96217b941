{{- if and .Values.deletionProtection.enabled (include "matryoshka.store.enabled" .) }}
{{- $name := print (include "matryoshka.globalName" . | replace ":" ".") ".protect-backups" }}
{{- $store := include "matryoshka.store.name" . }}
{{- /* Unlike the other deletion policies, this one goes with the release, so that an uninstalled chart's namespace can be deleted. */}}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ $name | quote }}
  labels: {{- include "matryoshka.labels" . | nindent 4 }}
spec:
  matchConstraints:
    {{- include "matryoshka.matchDefaults" . | nindent 4 }}
    namespaceSelector:
      matchLabels: {kubernetes.io/metadata.name: {{ .Release.Namespace | quote }}}
    resourceRules:
    - {apiGroups: [""], apiVersions: ["*"], operations: [DELETE], scope: "*", resources: [namespaces, persistentvolumeclaims, secrets]}
  validations:
  - expression: >-
      oldObject.metadata.name != {
        'Namespace': '{{ .Release.Namespace }}', 'PersistentVolumeClaim': '{{ $store }}', 'Secret': '{{ $store }}-key'
      }[request.kind.kind]
      || oldObject.metadata.?annotations[?'matryoshka.onmetal.de/protected'].orValue('') == 'false'
      || (namespaceObject != null && has(namespaceObject.metadata.deletionTimestamp))
    reason: Forbidden
    messageExpression: >-
      'The backups of all control planes depend on ' + request.kind.kind + ' ' + string(oldObject.metadata.name)
      + '. To delete it anyway, set its annotation matryoshka.onmetal.de/protected to false, or uninstall the chart first'
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ $name | quote }}
  labels: {{- include "matryoshka.labels" . | nindent 4 }}
spec:
  policyName: {{ $name | quote }}
  validationActions: [Deny]
{{- end }}
