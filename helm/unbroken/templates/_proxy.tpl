{{/* The proxy's container and volumes, in both modes. */}}

{{- define "unbroken.container" -}}
{{- $gateway := eq .Values.mode "gateway" -}}
{{- $image := .Values.image -}}
name: unbroken
{{- if $image.digest }}
image: {{ printf "%s@%s" $image.repository $image.digest | quote }}
{{- else }}
image: {{ printf "%s:%s" $image.repository ($image.tag | default .Chart.AppVersion) | quote }}
{{- end }}
imagePullPolicy: {{ $image.pullPolicy | quote }}
env:
  - {name: UNBROKEN_CONFIG, value: /etc/unbroken/unbroken.yaml}
  - {name: UNBROKEN_LISTEN, value: {{ ternary "*:8741" "127.0.0.1:8741" $gateway | quote }}}
  - {name: UNBROKEN_ADMIN_LISTEN, value: "*:9741"}
  {{- /* Not in the file, where a reload could make it outlast a running pod's grace period. */}}
  - {name: UNBROKEN_DRAIN, value: "{{ int .Values.drainSeconds }}s"}
  {{- if not $gateway }}
  {{- /* A sidecar is stopped after its only clients. */}}
  - {name: UNBROKEN_DRAIN_ACCEPT, value: 0s}
  {{- end }}
  {{- if .Values.redis.url }}
  - {name: UNBROKEN_JOURNAL, valueFrom: {secretKeyRef: {{ toJson .Values.redis.url }}}}
  {{- else if .Values.redis.enabled }}
  - {name: UNBROKEN_JOURNAL, value: {{ printf "redis://%s:6379" (include "unbroken.redis.name" .) | quote }}}
  {{- end }}
  {{- with .Values.env }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
{{- with .Values.envFrom }}
envFrom: {{ toJson . }}
{{- end }}
ports:
  {{- if $gateway }}
  - {name: http, containerPort: 8741}
  {{- end }}
  - {name: unbroken-admin, containerPort: 9741}
startupProbe:
  httpGet: {path: /readyz, port: 9741}
  periodSeconds: 1
  failureThreshold: 60
{{- /* Patient, since a restart cuts every stream. */}}
livenessProbe:
  httpGet: {path: /healthz, port: 9741}
  periodSeconds: 10
  timeoutSeconds: 5
  failureThreshold: 6
{{- if $gateway }}
readinessProbe:
  httpGet: {path: /readyz, port: 9741}
  periodSeconds: 2
  timeoutSeconds: 2
{{- end }}
resources:
  {{- toYaml .Values.resources | nindent 2 }}
securityContext:
  {{- toYaml .Values.securityContext | nindent 2 }}
volumeMounts:
  - {name: unbroken-config, mountPath: /etc/unbroken, readOnly: true}
  - {name: unbroken-journal, mountPath: /var/lib/unbroken}
  {{- range .Values.extraVolumeMounts }}
  - {{ toJson . }}
  {{- end }}
{{- end -}}

{{/* One projected volume, so that the file and its keys change in one step. */}}
{{- define "unbroken.volumes" -}}
- name: unbroken-config
  projected:
    sources:
      - configMap: {name: {{ include "unbroken.name" . | quote }}}
      {{- with .Values.accessToken }}
      - secret:
          name: {{ .name | quote }}
          items: [{key: {{ .key | quote }}, path: access-token}]
      {{- end }}
      {{- range $file, $secret := .Values.keys }}
      - secret:
          name: {{ $secret.name | quote }}
          items: [{key: {{ $secret.key | quote }}, path: {{ printf "keys/%s" $file | quote }}}]
      {{- end }}
- name: unbroken-journal
  emptyDir: {}
{{- range .Values.extraVolumes }}
- {{ toJson . }}
{{- end }}
{{- end -}}
