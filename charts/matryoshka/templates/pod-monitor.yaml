{{- if .Values.metrics.podMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ include "matryoshka.name" . | quote }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- merge (include "matryoshka.labels" . | fromYaml) (.Values.metrics.podMonitor.labels | default dict) | toYaml | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "matryoshka.selector" . | nindent 6 }}
  podMetricsEndpoints:
  - port: metrics
{{- end }}
