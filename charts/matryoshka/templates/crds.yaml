{{- /* Templates, because Helm never updates what is in a chart's crds directory. */}}
{{- if .Values.crds.install }}
{{- range $path, $_ := .Files.Glob "generated/*.json" }}
{{- $crd := $.Files.Get $path | fromJson }}
---
apiVersion: {{ $crd.apiVersion }}
kind: {{ $crd.kind }}
metadata:
  name: {{ $crd.metadata.name }}
  labels: {{- include "matryoshka.labels" $ | nindent 4 }}
  annotations:
    # Deleting a CRD would delete every tenant's control plane.
    helm.sh/resource-policy: keep
    argocd.argoproj.io/sync-options: Delete=false,Prune=false
spec: {{ toJson $crd.spec }}
{{- end }}
{{- end }}
