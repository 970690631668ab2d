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

{{/* Mistakes that the schema cannot name, and that would otherwise show only in a running pod. */}}
{{- define "unbroken.checkValues" -}}
{{- $gateway := eq .Values.mode "gateway" -}}
{{- $routes := toJson .Values.config.routes -}}
{{- if regexMatch `(?i)"api[_-]key":"[^$]` $routes -}}
  {{- fail "an api_key in config would be readable in a ConfigMap; name its Secret under keys, and use api_key_file" -}}
{{- end -}}
{{- $credentialHeader := `(?i)"headers":\{(?:"[^"]*":"[^"]*",)*"[^"]*(auth|key|token|secret|cookie|passw)[^"]*":` -}}
{{- if regexMatch (print $credentialHeader `"[^$"]*"`) $routes -}}
  {{- fail "a credential in headers would be readable in a ConfigMap; write ${NAME}, and set NAME from a Secret under env" -}}
{{- end -}}
{{- if regexMatch `://[^"/]*:[^$"][^"/]*@` (toJson .Values.config.journal) -}}
  {{- fail "a password in config.journal would be readable in a ConfigMap; name its Secret in redis.url" -}}
{{- end -}}
{{- if and $gateway (or (regexMatch `(?i)"(api[_-]key([_-]file)?|sigv4)":` $routes) (regexMatch $credentialHeader $routes)) (not .Values.accessToken) -}}
  {{- fail "anyone who reaches this gateway could spend its keys; set accessToken" -}}
{{- end -}}
{{- if and .Values.redis.enabled (or .Values.redis.url (not $gateway)) -}}
  {{- fail "redis.enabled is for a gateway that has no redis.url; turn it off" -}}
{{- end -}}
{{- $journal := .Values.config.journal -}}
{{- $namesStore := or (has (kindOf $journal) (list "bool" "string")) (regexMatch `(?i)"store":` (toJson $journal)) -}}
{{- if and $namesStore (or .Values.redis.enabled .Values.redis.url) -}}
  {{- fail "config.journal names a store, and so does redis; remove one of them" -}}
{{- end -}}
{{- if and (not $gateway) (eq .Values.monitoring.monitor "ServiceMonitor") -}}
  {{- fail "a sidecar has no Service; set monitoring.monitor to PodMonitor" -}}
{{- end -}}
{{- end -}}
