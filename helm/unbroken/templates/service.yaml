{{- if eq .Values.mode "gateway" }}
apiVersion: v1
kind: Service
metadata:
  {{- include "unbroken.metadata" . | nindent 2 }}
  {{- with .Values.service.annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  type: {{ .Values.service.type | quote }}
  selector:
    {{- include "unbroken.selector" . | nindent 4 }}
  ports:
    - {name: http, port: {{ int .Values.service.port }}, targetPort: http, appProtocol: http}
{{- if eq .Values.monitoring.monitor "ServiceMonitor" }}
---
{{- /* Apart from the first, so that a load balancer never publishes the metrics. */}}
apiVersion: v1
kind: Service
metadata:
  name: {{ printf "%s-admin" (include "unbroken.name" .) | quote }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "unbroken.labels" . | nindent 4 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    {{- include "unbroken.selector" . | nindent 4 }}
  ports:
    - {name: unbroken-admin, port: 9741, targetPort: unbroken-admin}
{{- end }}
{{- end }}
