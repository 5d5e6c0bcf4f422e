{{- define "planserve.name" -}}
{{- $name := ternary .Release.Name (printf "%s-planserve" .Release.Name) (contains "planserve" .Release.Name) -}}
{{- $name | replace "." "-" -}}
{{- end }}

{{- define "planserve.port" -}}8000{{- end }}

{{- define "planserve.selector" -}}
app.kubernetes.io/name: planserve
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- /* Takes the root context and further labels. */}}
{{- define "planserve.metadata" -}}
{{- $root := first . -}}
name: {{ include "planserve.name" $root }}
namespace: {{ $root.Release.Namespace | quote }}
labels:
  {{- include "planserve.selector" $root | nindent 2 }}
  app.kubernetes.io/managed-by: {{ $root.Release.Service }}
  helm.sh/chart: {{ printf "%s-%s" $root.Chart.Name $root.Chart.Version | replace "+" "_" }}
  {{- range rest . }}
  {{- range $name, $value := . }}
  {{ $name | quote }}: {{ $value | quote }}
  {{- end }}
  {{- end }}
{{- end }}
