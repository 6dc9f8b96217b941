{{- define "matryoshka.name" -}}
{{ contains "matryoshka" .Release.Name | ternary .Release.Name (printf "%s-matryoshka" .Release.Name) }}
{{- end }}

{{/* The name for objects outside the release's namespace, where two releases with the same name would collide. */}}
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

{{/* The operator's image in imageRegistry, as `matryoshka images` lists it. */}}
{{- define "matryoshka.image" -}}
{{- $image := include "matryoshka.officialImage" . }}
{{- $registry := print (trimSuffix "/" (.Values.imageRegistry | default "")) "/" }}
{{- if and .Values.imageRegistry (not (hasPrefix $registry $image)) }}
{{- $image = print $registry (regexReplaceAll "^([^/]*[.:][^/]*|localhost)/" $image "") }}
{{- end }}
{{- $image }}
{{- end }}

{{/* The Lease's name. Releases that serve different namespaces must not compete for one Lease. */}}
{{- define "matryoshka.lease" -}}
{{ with .Values.watchNamespace }}{{ . }}.{{ else }}{{ if .Values.watchNamespaces }}{{ .Release.Name }}.release.{{ end }}{{ end }}ac80ddf4.onmetal.de
{{- end }}

{{/* The namespaces that are served, separated by commas. Empty for all. */}}
{{- define "matryoshka.namespaces" -}}
{{ append (.Values.watchNamespaces | default list) .Values.watchNamespace | compact | uniq | sortAlpha | join "," }}
{{- end }}

{{/* Lists the plurals of the operator's namespaced kinds, each with the given suffix. */}}
{{- define "matryoshka.resources" -}}
{{- $names := list }}
{{- range $path, $_ := (first .).Files.Glob "generated/*.json" }}
{{- if ne (base $path) "controlplaneclasses.json" }}
{{- $names = append $names (print (base $path | trimSuffix ".json") (last $)) }}
{{- end }}
{{- end }}
{{- toJson $names }}
{{- end }}

{{/* Adds to the user's tolerations. These pods hold no data, so they leave a dead node after 20 s, not five minutes. */}}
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

{{/* Takes the root context and extra annotations. Tenants depend on the gateway, so Helm never deletes it. */}}
{{- define "matryoshka.gateway.metadata" -}}
labels: {{- include "matryoshka.gateway.selector" (first .) | nindent 2 }}
annotations: {{- merge (dict "helm.sh/resource-policy" "keep") (last .) | toYaml | nindent 2 }}
{{- end }}

{{/* The API server's defaults for a policy's rules. The rules are compared as a whole, so a GitOps tool would otherwise see drift. */}}
{{- define "matryoshka.matchDefaults" -}}
matchPolicy: Equivalent
objectSelector: {}
{{- end }}

{{/* Empty if there is no backup store. It is on if the value is missing, as after `helm upgrade --reuse-values`. */}}
{{- define "matryoshka.store.enabled" -}}
{{- $isExcluded := or (has "-backup" .Values.controllers) (not (or (has "*" .Values.controllers) (has "backup" .Values.controllers) (hasPrefix "-" (first .Values.controllers | default "-")))) }}
{{- if and (dig "enabled" true (.Values.backupStore | default dict)) (not $isExcluded) }}true{{ end }}
{{- end }}

{{- define "matryoshka.store.name" -}}
{{ include "matryoshka.name" . | trunc 55 | trimSuffix "-" }}-backups
{{- end }}

{{- define "matryoshka.store.selector" -}}
app.kubernetes.io/name: matryoshka-backups
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{/* Empty if the admission policy is off. Without that policy the tenant role would give every right, so it goes too. */}}
{{- define "matryoshka.tenantRole" -}}
{{ if .Values.admissionPolicy.enabled }}{{ include "matryoshka.globalName" . }}:tenant{{ end }}
{{- end }}

{{/* Empty if the operator writes no NetworkPolicy. `helm upgrade --reuse-values` may lack protectEtcd. */}}
{{- define "matryoshka.hasNetworkPolicies" -}}
{{ if or .Values.networkPolicies.enabled (dig "protectEtcd" true .Values.networkPolicies) }}true{{ end }}
{{- end }}

{{/* The Leases of the operator and its shards, as a JSON list. */}}
{{- define "matryoshka.leases" -}}
{{- $names := list (include "matryoshka.lease" .) }}
{{- range .Values.shards }}{{ $names = append $names (print . ".shard." (first $names)) }}{{ end }}
{{- toJson $names }}
{{- end }}
