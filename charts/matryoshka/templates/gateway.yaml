{{- if .Values.gateway.enabled }}
{{- $gateway := .Values.gateway }}
{{- $name := include "matryoshka.gateway.name" . }}
{{- $selector := include "matryoshka.gateway.selector" . }}
{{- if and (eq $gateway.service.type "NodePort") (not $gateway.service.nodePort) }}
{{- fail "gateway.service.nodePort is required for NodePort: give the same number as in gateway.port" }}
{{- end }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name | quote }}
  namespace: {{ .Release.Namespace | quote }}
  {{- include "matryoshka.gateway.metadata" (list . dict) | nindent 2 }}
spec:
  replicas: {{ $gateway.replicas }}
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels: {{- $selector | nindent 6 }}
  template:
    metadata:
      labels: {{- $selector | nindent 8 }}
        # Kubernetes refuses a restored copy of a pod that has the affinity below.
        velero.io/exclude-from-backup: "true"
      {{- with $gateway.podAnnotations }}
      annotations: {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      serviceAccountName: {{ $name | quote }}
      enableServiceLinks: false
      {{- with .Values.podSecurityContext }}
      securityContext: {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- with .Values.imagePullSecrets }}
      imagePullSecrets: {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- range $field := list "priorityClassName" "nodeSelector" }}
      {{- with get $gateway $field }}
      {{- dict $field . | toYaml | nindent 6 }}
      {{- end }}
      {{- end }}
      tolerations: {{- include "matryoshka.tolerations" $gateway.tolerations | nindent 6 }}
      {{- /* A spread constraint for nodes would be ignored wherever a node lacks the zone label. */}}
      {{- $term := dict "topologyKey" "kubernetes.io/hostname" "labelSelector" (dict "matchLabels" (fromYaml $selector)) "matchLabelKeys" (list "pod-template-hash") }}
      {{- $antiAffinity := dict "preferredDuringSchedulingIgnoredDuringExecution" (list (dict "weight" 100 "podAffinityTerm" $term)) }}
      affinity: {{- merge (deepCopy ($gateway.affinity | default dict)) (dict "podAntiAffinity" $antiAffinity) | toYaml | nindent 8 }}
      topologySpreadConstraints:
      - maxSkew: 1
        topologyKey: topology.kubernetes.io/zone
        whenUnsatisfiable: ScheduleAnyway
        labelSelector:
          matchLabels: {{- $selector | nindent 12 }}
      containers:
      - name: gateway
        image: {{ include "matryoshka.image" . | quote }}
        imagePullPolicy: {{ .Values.image.pullPolicy }}
        args:
        - gateway
        - --domain={{ required "gateway.domain is required: tenants get <name>.<namespace>.<domain>" $gateway.domain }}
        - --connections-per-tenant={{ int $gateway.connectionsPerTenant }}
        - --log-level={{ .Values.log.level }}
        - --log-format={{ .Values.log.format }}
        {{- with include "matryoshka.namespaces" . }}
        - --namespaces={{ . }}
        {{- end }}
        {{- range $gateway.extraArgs }}
        - {{ quote . }}
        {{- end }}
        ports:
        - {name: tls, containerPort: 8443}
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
        terminationMessagePolicy: FallbackToLogsOnError
        {{- with $gateway.resources }}
        resources: {{- toYaml . | nindent 10 }}
        {{- end }}
        {{- with .Values.securityContext }}
        securityContext: {{- toYaml . | nindent 10 }}
        {{- end }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name | quote }}
  namespace: {{ .Release.Namespace | quote }}
  {{- include "matryoshka.gateway.metadata" (list . $gateway.service.annotations) | nindent 2 }}
spec:
  ipFamilyPolicy: PreferDualStack
  {{- range $field := list "type" "loadBalancerClass" "loadBalancerSourceRanges" "externalTrafficPolicy" }}
  {{- with get $gateway.service $field }}
  {{- dict $field . | toYaml | nindent 2 }}
  {{- end }}
  {{- end }}
  selector: {{- $selector | nindent 4 }}
  ports:
  - name: tls
    port: {{ $gateway.port }}
    targetPort: tls
    {{- with $gateway.service.nodePort }}
    nodePort: {{ . }}
    {{- end }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ $name | quote }}
  namespace: {{ .Release.Namespace | quote }}
  {{- include "matryoshka.gateway.metadata" (list . dict) | nindent 2 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- $selector | nindent 6 }}
{{- end }}
