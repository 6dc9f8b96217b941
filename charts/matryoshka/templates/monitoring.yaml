{{- /* Takes a list of the root context and one of the values under `metrics`. */}}
{{- define "matryoshka.monitoring.metadata" -}}
name: {{ include "matryoshka.name" (first .) | quote }}
namespace: {{ (first .).Release.Namespace | quote }}
labels: {{- merge (include "matryoshka.labels" (first .) | fromYaml) ((last .).labels | default dict) | toYaml | nindent 2 }}
{{- end }}

{{- /* An upgrade with --reuse-values may lack any of these values. */}}
{{- $metrics := .Values.metrics }}
{{- $authorization := dict "credentials" (dict "name" (print (include "matryoshka.name" .) "-metrics") "key" "token") }}

{{- if ($metrics.serviceMonitor).enabled }}
{{- $selectors := dict "metrics" (include "matryoshka.selector" .) }}
{{- if .Values.gateway.enabled }}
{{- $_ := set $selectors "gateway-metrics" (include "matryoshka.gateway.selector" .) }}
{{- end }}
{{- /* The gateway's own Service is public, and so has no port for metrics. */}}
{{- range $suffix, $selector := $selectors }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ printf "%s-%s" (include "matryoshka.name" $ | trunc 47 | trimSuffix "-") $suffix | quote }}
  namespace: {{ $.Release.Namespace | quote }}
  labels: {{- include "matryoshka.labels" $ | nindent 4 }}
spec:
  clusterIP: None
  selector: {{- $selector | nindent 4 }}
  ports:
  - {name: metrics, port: 8080, targetPort: metrics}
{{- end }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata: {{- include "matryoshka.monitoring.metadata" (list . $metrics.serviceMonitor) | nindent 2 }}
spec:
  selector:
    matchLabels: {{- include "matryoshka.selector" . | nindent 6 }}
  endpoints:
  # honorLabels keeps each series' `namespace` label, which names the tenant's namespace.
  - {port: metrics, honorLabels: true, authorization: {{ toJson $authorization }}}
{{- end }}

{{- if ($metrics.podMonitor).enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata: {{- include "matryoshka.monitoring.metadata" (list . $metrics.podMonitor) | nindent 2 }}
spec:
  selector:
    matchLabels:
      app.kubernetes.io/instance: {{ .Release.Name | quote }}
    matchExpressions:
    - {key: app.kubernetes.io/name, operator: In, values: [matryoshka, matryoshka-gateway]}
  podMetricsEndpoints:
  - {port: metrics, honorLabels: true, authorization: {{ toJson $authorization }}}
{{- end }}

{{- if ($metrics.rules).enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata: {{- include "matryoshka.monitoring.metadata" (list . $metrics.rules) | nindent 2 }}
{{- $rules := .Files.Get "monitoring/rules.yaml" | fromYaml }}
{{- range $group := $rules.groups }}
{{- range $rule := $group.rules }}
{{- $page := $metrics.rules.runbookURL | default "docs/runbooks.md" }}
{{- $_ := set $rule.annotations "runbook_url" (printf "%s#%s" $page (lower $rule.alert)) }}
{{- end }}
{{- end }}
spec: {{- toYaml $rules | nindent 2 }}
{{- end }}

{{- if ($metrics.dashboard).enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata: {{- include "matryoshka.monitoring.metadata" (list . $metrics.dashboard) | nindent 2 }}
data:
  matryoshka.json: {{ .Files.Get "monitoring/dashboard.json" | fromJson | toJson | quote }}
{{- end }}
