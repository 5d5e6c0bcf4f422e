{{- with .Values.autoscaling }}
{{- if .enabled }}
{{- if not (addf .queueDelaySeconds .loadRatio .cpuPercent) }}
{{- fail "autoscaling needs a target: queueDelaySeconds, loadRatio or cpuPercent" }}
{{- end }}
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  {{- include "planserve.metadata" (list $) | nindent 2 }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: {{ include "planserve.name" $ }}}
  minReplicas: {{ .minReplicas }}
  maxReplicas: {{ .maxReplicas }}
  behavior: {{ toJson .behavior }}
  metrics:
    {{- range $name, $target := dict "planserve_queue_delay_seconds" .queueDelaySeconds "planserve_load_ratio" .loadRatio }}
    {{- if float64 $target }}
    - type: Pods
      pods:
        metric: {name: {{ $name }}}
        target: {type: AverageValue, averageValue: {{ mulf $target 1000 | ceil | int }}m}
    {{- end }}
    {{- end }}
    {{- with .cpuPercent }}
    - type: Resource
      resource:
        name: cpu
        target: {type: Utilization, averageUtilization: {{ . }}}
    {{- end }}
{{- end }}
{{- end }}
