{{- define "matryoshka.name" -}}
{{ contains "matryoshka" .Release.Name | ternary .Release.Name (printf "%s-matryoshka" .Release.Name) }}
{{- end }}

{{/* For objects outside the release's namespace, where releases of one name could meet. */}}
{{- define "matryoshka.globalName" -}}
{{ include "matryoshka.name" . }}:{{ .Release.Namespace }}
{{- end }}

{{- define "matryoshka.selector" -}}
app.kubernetes.io/name: matryoshka
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "matryoshka.labels" -}}
{{ include "matryoshka.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{- define "matryoshka.officialImage" -}}
{{- if regexMatch ":[^/]*$" .Values.image.repository }}
{{- fail "image.repository must have no tag or digest: give those in image.tag and image.digest" }}
{{- end -}}
{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}{{ with .Values.image.digest }}@{{ . }}{{ end }}
{{- end }}

{{/* Under imageRegistry, as `matryoshka images` names it. */}}
{{- define "matryoshka.image" -}}
{{- $image := include "matryoshka.officialImage" . }}
{{- $registry := print (trimSuffix "/" (.Values.imageRegistry | default "")) "/" }}
{{- if and .Values.imageRegistry (not (hasPrefix $registry $image)) }}
{{- $image = print $registry (regexReplaceAll "^([^/]*[.:][^/]*|localhost)/" $image "") }}
{{- end }}
{{- $image }}
{{- end }}

{{/* Releases that serve different namespaces must not wait for each other. */}}
{{- define "matryoshka.lease" -}}
{{ with .Values.watchNamespace }}{{ . }}.{{ else }}{{ if .Values.watchNamespaces }}{{ .Release.Name }}.release.{{ end }}{{ end }}ac80ddf4.onmetal.de
{{- end }}

{{/* The namespaces that are served, separated by commas. Empty for all. */}}
{{- define "matryoshka.namespaces" -}}
{{ append (.Values.watchNamespaces | default list) .Values.watchNamespace | compact | uniq | sortAlpha | join "," }}
{{- end }}

{{/* The plurals of our namespaced kinds as a list, each with the suffix that is given. */}}
{{- define "matryoshka.resources" -}}
{{- $names := list }}
{{- range $path, $_ := (first .).Files.Glob "generated/*.json" }}
{{- if ne (base $path) "controlplaneclasses.json" }}
{{- $names = append $names (print (base $path | trimSuffix ".json") (last $)) }}
{{- end }}
{{- end }}
{{- toJson $names }}
{{- end }}

{{/* Takes the user's tolerations. Our pods hold no data, so they leave a dead node after 20 s and not after five minutes. */}}
{{- define "matryoshka.tolerations" -}}
{{- $all := . | default list }}
{{- range $key := list "node.kubernetes.io/not-ready" "node.kubernetes.io/unreachable" }}
{{- if not (contains $key (toJson $)) }}
{{- $all = append $all (dict "key" $key "operator" "Exists" "effect" "NoExecute" "tolerationSeconds" 20) }}
{{- end }}
{{- end }}
{{- toYaml $all }}
{{- end }}

{{- define "matryoshka.gateway.name" -}}
{{ include "matryoshka.name" . | trunc 55 | trimSuffix "-" }}-gateway
{{- end }}

{{- define "matryoshka.gateway.selector" -}}
app.kubernetes.io/name: matryoshka-gateway
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{/* Takes the chart, and more annotations. Tenants depend on the gateway, so Helm never deletes it. */}}
{{- define "matryoshka.gateway.marks" -}}
labels: {{- include "matryoshka.gateway.selector" (first .) | nindent 2 }}
annotations: {{- merge (dict "helm.sh/resource-policy" "keep") (last .) | toYaml | nindent 2 }}
{{- end }}

{{/* What the server would fill in to a policy's rules, which it compares whole, and so a GitOps tool would see as drift. */}}
{{- define "matryoshka.matchDefaults" -}}
matchPolicy: Equivalent
objectSelector: {}
{{- end }}
