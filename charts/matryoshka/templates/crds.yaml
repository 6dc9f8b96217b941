{{- /* The CRDs are templates, because Helm never updates the files in a chart's crds directory. */}}
{{- if .Values.crds.install }}
{{- range $path, $_ := .Files.Glob "generated/**.json" }}
{{- if dig (dir $path | base) true $.Values.apis }}
{{- $crd := $.Files.Get $path | fromJson }}
---
apiVersion: {{ $crd.apiVersion }}
kind: {{ $crd.kind }}
metadata:
  name: {{ $crd.metadata.name }}
  labels:
    {{- include "matryoshka.labels" $ | nindent 4 }}
    {{- with $crd.metadata.labels }}{{ toYaml . | nindent 4 }}{{ end }}
  annotations:
    {{- with $crd.metadata.annotations }}{{ toYaml . | nindent 4 }}{{ end }}
    # Deleting a CRD would delete every tenant's control plane.
    helm.sh/resource-policy: keep
    argocd.argoproj.io/sync-options: Delete=false,Prune=false
spec: {{ toJson $crd.spec }}
{{- end }}
{{- end }}
{{- end }}
