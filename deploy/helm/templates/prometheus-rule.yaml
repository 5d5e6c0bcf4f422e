{{- if .Values.prometheusRule.enabled }}
{{- $job := `job="planserve"` }}
{{- $release := printf "%s,namespace=%q,service=%q" $job .Release.Namespace (include "planserve.name" .) }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "planserve.metadata" (list . .Values.prometheusRule.labels) | nindent 2 }}
spec:
  {{- .Files.Get "files/alerts.yml" | replace $job $release | fromYaml | toYaml | nindent 2 }}
{{- end }}
