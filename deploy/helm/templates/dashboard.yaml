{{- if .Values.dashboard.enabled }}
{{- $metadata := include "planserve.metadata" (list . .Values.dashboard.labels) | fromYaml }}
apiVersion: v1
kind: ConfigMap
metadata: {{ set $metadata "name" (printf "%s-dashboard" $metadata.name) | toJson }}
data:
  planserve.json: |
    {{- .Files.Get "files/dashboard.json" | nindent 4 }}
{{- end }}
