{{/* The proxy's configuration file: the user's `config`, and what follows from the other values. */}}

{{- define "unbroken.routes" -}}
{{- if .Values.config.routes -}}
{{ toYaml .Values.config.routes }}
{{- else -}}
anthropic: https://api.anthropic.com
openai: https://api.openai.com
gemini: https://generativelanguage.googleapis.com
{{- end -}}
{{- end -}}

{{- define "unbroken.config" -}}
{{- include "unbroken.checkValues" . -}}
{{- $config := deepCopy .Values.config -}}
{{- $_ := set $config "routes" (include "unbroken.routes" . | fromYaml) -}}
{{- if .Values.accessToken -}}
  {{- $_ = set $config "access_token_file" "access-token" -}}
{{- end -}}
{{- $journal := $config.journal | default dict -}}
{{- if and .Values.redis.enabled (kindIs "map" $journal) -}}
  {{- /* The journal should prune itself before Redis has to evict. */ -}}
  {{- $_ = set $config "journal" (merge $journal (dict "size" (printf "%dMiB" (div .Values.redis.maxMemoryMiB 2)))) -}}
{{- end -}}
{{- if eq .Values.mode "gateway" -}}
  {{- $hosts := list (include "unbroken.name" .) -}}
  {{- range list .Release.Namespace "svc" .Values.clusterDomain -}}
    {{- $hosts = append $hosts (printf "%s.%s" (last $hosts) .) -}}
  {{- end -}}
  {{- $_ = set $config "allowed_hosts" (concat $hosts ($config.allowed_hosts | default list)) -}}
{{- end -}}
{{- toYaml $config -}}
{{- end -}}
