{{- $monitor := .Values.monitoring.monitor }}
{{- if ne $monitor "none" }}
apiVersion: monitoring.coreos.com/v1
kind: {{ $monitor }}
metadata:
  {{- include "unbroken.monitoring.metadata" . | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include (ternary "unbroken.selector" "unbroken.sidecar.labels" (eq .Values.mode "gateway")) . | nindent 6 }}
  {{- if eq .Values.mode "sidecar" }}
  {{- /* So that UnbrokenDown does not miss a sidecar whose agent has finished. */}}
  podTargetLabels: [unbroken-sidecar]
  {{- end }}
  {{ ternary "podMetricsEndpoints" "endpoints" (eq $monitor "PodMonitor") }}:
    - port: unbroken-admin
      path: /metrics
      interval: {{ .Values.monitoring.interval | quote }}
{{- end }}
{{- if .Values.monitoring.rules }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "unbroken.monitoring.metadata" . | nindent 2 }}
spec:
  {{- .Files.Get "files/alerts.yaml" | nindent 2 }}
{{- end }}
