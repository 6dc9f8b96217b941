{{- /* `helm upgrade --reuse-values` may lack the leaderElection values. */}}
{{- $election := .Values.leaderElection | default dict }}
{{- $duration := $election.leaseDurationSeconds | default 120 | int }}
{{- $deadline := $election.renewDeadlineSeconds | default 90 | int }}
{{- $period := $election.retryPeriodSeconds | default 2 | int }}
{{- if ge $deadline $duration }}
{{- fail "leaderElection.renewDeadlineSeconds: must be less than leaseDurationSeconds" }}
{{- else if gt (mul $period 3) $deadline }}
{{- fail "leaderElection.retryPeriodSeconds: must be at most a third of renewDeadlineSeconds" }}
{{- end }}
{{- range $shard := prepend (.Values.shards | default list) "" }}
{{- with $ }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: "{{ include "matryoshka.name" . }}{{ with $shard }}-shard-{{ . }}{{ end }}"
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "matryoshka.labels" . | nindent 4 }}
spec:
  replicas: {{ .Values.replicas }}
  selector:
    matchLabels: {{- include "matryoshka.selector" . | nindent 6 }}
      {{- with $shard }}
      matryoshka.onmetal.de/shard: {{ . | quote }}
      {{- else }}
    matchExpressions: [{key: matryoshka.onmetal.de/shard, operator: DoesNotExist}]
      {{- end }}
  template:
    metadata:
      labels: {{- merge (include "matryoshka.labels" . | fromYaml) (.Values.podLabels | default dict) | toYaml | nindent 8 }}
        {{- with $shard }}
        matryoshka.onmetal.de/shard: {{ . | quote }}
        {{- end }}
      {{- with .Values.podAnnotations }}
      annotations: {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      serviceAccountName: {{ include "matryoshka.name" . | quote }}
      enableServiceLinks: false
      {{- with .Values.podSecurityContext }}
      securityContext: {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- range $field := list "imagePullSecrets" "priorityClassName" "nodeSelector" "affinity" "topologySpreadConstraints" }}
      {{- with get $.Values $field }}
      {{- dict $field . | toYaml | nindent 6 }}
      {{- end }}
      {{- end }}
      tolerations: {{- include "matryoshka.tolerations" .Values.tolerations | nindent 6 }}
      volumes:
      # Without the Secret, the operator still runs, and serves its metrics to nobody.
      - {name: metrics-token, secret: {secretName: "{{ include "matryoshka.name" . }}-metrics", optional: true}}
      containers:
      - name: operator
        image: {{ include "matryoshka.image" . | quote }}
        imagePullPolicy: {{ .Values.image.pullPolicy }}
        args:
        - operator
        - --leader-elect
        - --leader-election-id={{ with $shard }}{{ . }}.shard.{{ end }}{{ include "matryoshka.lease" . }}
        {{- /* A pod runs one instance of its container at a time, so a restarted container may take over its own Lease. */}}
        - --leader-election-identity=pod/{{ .Release.Namespace }}/$(POD_NAME)/$(POD_UID)
        - --leader-elect-lease-duration={{ $duration }}s
        - --leader-elect-renew-deadline={{ $deadline }}s
        - --leader-elect-retry-period={{ $period }}s
        {{- if $shard }}
        - --shard-selector=matryoshka.onmetal.de/shard={{ $shard }}
        {{- else if .Values.shards }}
        - --shard-selector=matryoshka.onmetal.de/shard notin ({{ join "," .Values.shards }})
        {{- end }}
        - {{ print "--helper-image=" (include "matryoshka.officialImage" .) | quote }}
        {{- with .Values.imageRegistry }}
        - {{ print "--image-registry=" . | quote }}
        {{- end }}
        - --max-rolling={{ .Values.maxRolling | int }}
        - --max-waking={{ .Values.maxWaking | default 4 | int }}
        - --polls-per-second={{ .Values.pollsPerSecond | default 1.5 }}
        - --controllers={{ join "," .Values.controllers }}{{ if not .Values.apis.devops }},-cluster,-machine{{ end }}{{ if not .Values.apis.etcdadm }},-etcdadmconfig{{ end }}{{ if or $shard (not .Values.apis.sites) }},-sites{{ end }}
        {{- with .Values.hosts.allowedRanges }}
        - {{ print "--allowed-host-ranges=" (join "," .) | quote }}
        {{- end }}
        {{- if .Values.hosts.inlineCredentials }}
        - --inline-credentials
        {{- end }}
        {{- with include "matryoshka.tenantRole" . }}
        - {{ print "--tenant-role=" . | quote }}
        {{- end }}
        {{- if include "matryoshka.hasNetworkPolicies" . }}
        {{- $own := dict "namespaceSelector" (dict "matchLabels" (dict "kubernetes.io/metadata.name" .Release.Namespace)) "podSelector" (dict "matchLabels" (include "matryoshka.selector" . | fromYaml)) }}
        {{- $rules := dict "operator" $own }}
        {{- if .Values.networkPolicies.enabled }}
        {{- $egress := concat .Values.networkPolicies.egress .Values.networkPolicies.extraEgress | default list }}
        {{- if include "matryoshka.store.enabled" . }}
        {{- $store := set (deepCopy $own) "podSelector" (dict "matchLabels" (include "matryoshka.store.selector" . | fromYaml)) }}
        {{- $egress = append $egress (dict "to" (list $store) "ports" (list (dict "port" 8443 "protocol" "TCP"))) }}
        {{- end }}
        {{- $rules = set $rules "egress" $egress }}
        {{- end }}
        - {{ print "--network-policy=" (toJson $rules) | quote }}
        {{- end }}
        {{- if include "matryoshka.store.enabled" . }}
        - --backup-store={{ .Release.Namespace }}/{{ include "matryoshka.store.name" . }}
        - --keep-deleted-backups={{ dig "keepDeleted" "168h" (.Values.backupStore | default dict) }}
        {{- end }}
        - --metrics-token-file=/var/run/secrets/metrics/token
        - --log-level={{ .Values.log.level }}
        - --log-format={{ .Values.log.format }}
        {{- with include "matryoshka.namespaces" . }}
        - --namespaces={{ . }}
        {{- end }}
        {{- if .Values.gateway.enabled }}
        - --gateway-domain={{ .Values.gateway.domain }}
        - --gateway-port={{ .Values.gateway.port }}
        - --gateway-namespace={{ .Release.Namespace }}
        - --gateway-service={{ include "matryoshka.gateway.name" . }}
        {{- end }}
        {{- range .Values.extraArgs }}
        - {{ quote . }}
        {{- end }}
        env:
        - {name: POD_NAME, valueFrom: {fieldRef: {apiVersion: v1, fieldPath: metadata.name}}}
        - {name: POD_UID, valueFrom: {fieldRef: {apiVersion: v1, fieldPath: metadata.uid}}}
        volumeMounts:
        - {name: metrics-token, mountPath: /var/run/secrets/metrics, readOnly: true}
        ports:
        - {name: metrics, containerPort: 8080}
        - {name: health, containerPort: 8081}
        readinessProbe:
          httpGet: {path: /readyz, port: health}
          periodSeconds: 2
          timeoutSeconds: 5
        livenessProbe:
          httpGet: {path: /healthz, port: health}
          timeoutSeconds: 5
          failureThreshold: 6
        # A drain evicts the operator together with etcd members, and the operator must first move their leadership.
        lifecycle:
          preStop:
            sleep: {seconds: 5}
        terminationMessagePolicy: FallbackToLogsOnError
        {{- range $field := list "resources" "securityContext" }}
        {{- with get $.Values $field }}
        {{- dict $field . | toYaml | nindent 8 }}
        {{- end }}
        {{- end }}
{{- end }}
{{- end }}
