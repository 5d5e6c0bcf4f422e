{{- if .Values.models.manifests }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "planserve.metadata" (list .) | nindent 2 }}
data:
  {{- range $name, $manifest := .Values.models.manifests }}
  {{ quote $name }}: {{ ternary $manifest (toYaml $manifest) (kindIs "string" $manifest) | toJson }}
  {{- end }}
{{- end }}
