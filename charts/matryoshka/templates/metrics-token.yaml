{{- $name := print (include "matryoshka.name" .) "-metrics" }}
{{- /* Kubernetes fills in this account's token, so the chart needs no random value, which GitOps would see as drift.
The account has no role: its token serves only as the password of the operator's metrics. */}}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $name | quote }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "matryoshka.labels" . | nindent 4 }}
---
apiVersion: v1
kind: Secret
type: kubernetes.io/service-account-token
metadata:
  name: {{ $name | quote }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "matryoshka.labels" . | nindent 4 }}
  annotations: {kubernetes.io/service-account.name: {{ $name | quote }}}
