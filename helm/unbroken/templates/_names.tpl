{{/* Short enough for a suffix, and fit to name a Service. */}}
{{- define "unbroken.name" -}}
{{- $name := ternary .Release.Name (printf "%s-unbroken" .Release.Name) (contains "unbroken" .Release.Name) -}}
{{- $name = .Values.fullnameOverride | default $name | replace "." "-" -}}
{{- regexReplaceAll "^([0-9])" $name "unbroken-${1}" | trunc 57 | trimAll "-" -}}
{{- end -}}

{{- define "unbroken.redis.name" -}}
{{ include "unbroken.name" . }}-redis
{{- end -}}

{{- define "unbroken.selector" -}}
app.kubernetes.io/name: unbroken
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end -}}

{{- define "unbroken.redis.selector" -}}
app.kubernetes.io/name: unbroken-redis
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end -}}

{{- define "unbroken.labels" -}}
{{ include "unbroken.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service | quote }}
{{- end -}}

{{- define "unbroken.metadata" -}}
name: {{ include "unbroken.name" . | quote }}
namespace: {{ .Release.Namespace | quote }}
labels:
  {{- include "unbroken.labels" . | nindent 2 }}
{{- end -}}

{{- define "unbroken.monitoring.metadata" -}}
name: {{ include "unbroken.name" . | quote }}
namespace: {{ .Release.Namespace | quote }}
labels:
  {{- mergeOverwrite (include "unbroken.labels" . | fromYaml) .Values.monitoring.labels | toYaml | nindent 2 }}
{{- end -}}
