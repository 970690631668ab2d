{{- if eq .Values.mode "gateway" }}
{{- $selector := include "unbroken.selector" . | fromYaml }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "unbroken.metadata" . | nindent 2 }}
spec:
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ int .Values.replicas }}
  {{- end }}
  strategy:
    rollingUpdate: {maxUnavailable: 0}
  selector:
    matchLabels: {{ toJson $selector }}
  template:
    metadata:
      labels:
        {{- merge (include "unbroken.labels" . | fromYaml) .Values.podLabels | toYaml | nindent 8 }}
      {{- with .Values.podAnnotations }}
      annotations:
        {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      {{- /* The margin is for the last error events, the journal and traces. */}}
      terminationGracePeriodSeconds: {{ add (int .Values.drainSeconds) 30 }}
      automountServiceAccountToken: false
      {{- /* A Service named unbroken would otherwise add UNBROKEN_* variables. */}}
      enableServiceLinks: false
      {{- with .Values.podSecurityContext }}
      securityContext: {{ toJson . }}
      {{- end }}
      containers:
        - {{ include "unbroken.container" . | indent 10 | trim }}
      volumes:
        {{- include "unbroken.volumes" . | nindent 8 }}
      topologySpreadConstraints:
        {{- with .Values.topologySpreadConstraints }}
        {{- toYaml . | nindent 8 }}
        {{- else }}
        {{- range list "kubernetes.io/hostname" "topology.kubernetes.io/zone" }}
        - topologyKey: {{ . }}
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{ toJson $selector }}
        {{- end }}
        {{- end }}
      {{- range $key := list "affinity" "nodeSelector" "tolerations" "priorityClassName" "serviceAccountName" "imagePullSecrets" }}
      {{- with get $.Values $key }}
      {{ $key }}: {{ toJson . }}
      {{- end }}
      {{- end }}
{{- end }}
