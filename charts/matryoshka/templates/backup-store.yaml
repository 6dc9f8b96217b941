{{- if include "matryoshka.store.enabled" . }}
{{- /* `helm upgrade --reuse-values` lacks these values, so each has its default here too. */}}
{{- $store := .Values.backupStore | default dict }}
{{- $name := include "matryoshka.store.name" . }}
{{- $selector := include "matryoshka.store.selector" . }}
{{- $labels := print $selector "\napp.kubernetes.io/managed-by: " .Release.Service }}
{{- $bucket := dig "s3" "bucket" "" $store | empty | ternary dict $store.s3 }}
{{- $role := dig "role" "arn" "" $store | empty | ternary dict $store.role }}
{{- if and $role (not $bucket) }}
{{- fail "backupStore.role needs backupStore.s3.bucket" }}
{{- end }}
{{- if and $bucket (eq (empty $role) (empty (dig "credentialsSecret" "name" "" $bucket))) }}
{{- fail "set either backupStore.role.arn, or backupStore.s3.credentialsSecret.name: a Secret in the chart's namespace with AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY" }}
{{- end }}
{{- if $role }}
# The role trusts this account, which has no rights in the host cluster.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $name | quote }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- $labels | nindent 4 }}
---
{{- end }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name | quote }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- $labels | nindent 4 }}
spec:
  replicas: 1
  # Only one pod may use the volume, and each counts the quotas by itself.
  strategy: {type: Recreate}
  selector:
    matchLabels: {{- $selector | nindent 6 }}
  template:
    metadata:
      labels: {{- $selector | nindent 8 }}
    spec:
      {{- if $role }}
      serviceAccountName: {{ $name | quote }}
      {{- end }}
      automountServiceAccountToken: false
      enableServiceLinks: false
      {{- /* OpenShift assigns the volume's group itself, and refuses any other. */}}
      {{- $group := .Capabilities.APIVersions.Has "security.openshift.io/v1" | ternary dict (dict "fsGroup" 65532) }}
      securityContext: {{- merge (deepCopy (.Values.podSecurityContext | default dict)) $group (dict "fsGroupChangePolicy" "OnRootMismatch") | toYaml | nindent 8 }}
      {{- with .Values.imagePullSecrets }}
      imagePullSecrets: {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- /* The store runs where the operator does, unless it has a placement of its own. */}}
      {{- range $field := list "priorityClassName" "nodeSelector" "tolerations" }}
      {{- with get $store $field | default (get $.Values $field) }}
      {{- dict $field . | toYaml | nindent 6 }}
      {{- end }}
      {{- end }}
      {{- with $store.affinity }}
      affinity: {{- toYaml . | nindent 8 }}
      {{- end }}
      volumes:
      # The operator creates this Secret when it starts.
      - {name: serving, secret: {secretName: "{{ $name }}-tls"}}
      {{- if $bucket }}
      # Each upload is held here until it is complete.
      - {name: store, emptyDir: {}}
      {{- if $role }}
      - name: credentials
        projected:
          sources: [{serviceAccountToken: {path: token, audience: {{ $role.audience | default "sts.amazonaws.com" | quote }}}}]
      {{- else }}
      - {name: credentials, secret: {secretName: {{ $bucket.credentialsSecret.name | quote }}}}
      {{- end }}
      {{- with $bucket.caSecret }}
      - {name: authority, secret: {secretName: {{ .name | quote }}, items: [{key: {{ .key | default "ca.crt" | quote }}, path: ca.crt}]}}
      {{- end }}
      {{- else }}
      - {name: store, persistentVolumeClaim: {claimName: {{ $name | quote }}}}
      {{- end }}
      containers:
      - name: store
        image: {{ include "matryoshka.image" . | quote }}
        imagePullPolicy: {{ .Values.image.pullPolicy }}
        args:
        - helper
        - backup-store
        - --quota={{ $store.quota | default "20Gi" }}
        {{- with $bucket }}
        {{- /* The store reads the mounted credentials, so it never looks at the Secret's name. */}}
        - {{ print "--bucket=" (merge (deepCopy .) (dict "credentialsSecret" (dict "name" "")) | toJson | replace "$" "$$") | quote }}
        {{- end }}
        {{- range $flag, $value := dict "role-arn" $role.arn "sts-endpoint" $role.stsEndpoint }}
        {{- with $value }}
        - {{ print "--" $flag "=" (replace "$" "$$" .) | quote }}
        {{- end }}
        {{- end }}
        - --log-level={{ .Values.log.level }}
        - --log-format={{ .Values.log.format }}
        ports:
        - {name: https, containerPort: 8443}
        volumeMounts:
        {{- range $mount := list "serving" "store" (empty $bucket | ternary "" "credentials") (empty $bucket.caSecret | ternary "" "authority") | compact }}
        - {name: {{ $mount }}, mountPath: /srv/kubernetes/{{ $mount }}}
        {{- end }}
        readinessProbe:
          tcpSocket: {port: https}
          periodSeconds: 2
        terminationMessagePolicy: FallbackToLogsOnError
        resources: {{- $store.resources | default (dict "requests" (dict "cpu" "10m" "memory" "32Mi")) | toYaml | nindent 10 }}
        {{- with .Values.securityContext }}
        securityContext: {{- toYaml . | nindent 10 }}
        {{- end }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name | quote }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- $labels | nindent 4 }}
spec:
  selector: {{- $selector | nindent 4 }}
  ports:
  - {name: https, port: 8443, targetPort: https}
{{- if not $bucket }}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: {{ $name | quote }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- $labels | nindent 4 }}
  # The backups outlive the release, whichever tool removes it.
  annotations:
    helm.sh/resource-policy: keep
    argocd.argoproj.io/sync-options: Prune=false,Delete=false
spec:
  accessModes: [ReadWriteOnce]
  {{- with dig "volume" "storageClassName" "" $store }}
  storageClassName: {{ . | quote }}
  {{- end }}
  resources:
    requests: {storage: {{ dig "volume" "size" "10Gi" $store | quote }}}
{{- end }}
{{- end }}
