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
{{- $ownKey := regexMatch `(?i)"(api[_-]key([_-]file)?|sigv4)":` $routes -}}
{{- $ownKey = or $ownKey (regexMatch $credentialHeader $routes) (and (regexMatch `(?i)"platform":"vertex"` $routes) (not (regexMatch `(?i)"forward[_-]credentials":` $routes))) -}}
{{- if and $gateway $ownKey (not (or .Values.accessToken .Values.config.access_tokens)) -}}
  {{- fail "anyone who reaches this gateway could spend its keys; set accessToken or config.access_tokens" -}}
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
{{- $grammar := .Files.Get "files/grammar.yaml" | fromYaml -}}
{{- include "unbroken.checkSetting" (dict "grammar" $grammar "Values" .Values "rule" "config" "path" "config" "value" .Values.config) -}}
{{- end -}}

{{/* Holds `value`, which stands at `path`, to the rule named `rule` in files/grammar.yaml. */}}
{{- define "unbroken.checkSetting" -}}
{{- $rule := get .grammar .rule -}}
{{- if or (not $rule) (kindIs "invalid" .value) -}}
{{- else if and $rule.list (kindIs "slice" .value) -}}
  {{- range $index, $item := .value -}}
    {{- include "unbroken.checkSetting" (set (set (omit $) "value" $item) "path" (printf "%s[%d]" $.path $index)) -}}
  {{- end -}}
{{- else if and (or $rule.keys $rule.each) (kindIs "map" .value) -}}
  {{- range $key, $item := .value -}}
    {{- $path := printf "%s.%s" $.path $key -}}
    {{- $inner := $rule.each | default (get ($rule.keys | default dict) (lower $key | replace "-" "_")) -}}
    {{- if not $inner -}}
      {{- fail (printf "%s is an unknown key; use one of: %s" $path (keys $rule.keys | sortAlpha | join ", ")) -}}
    {{- end -}}
    {{- include "unbroken.checkSetting" (set (set (set (omit $) "value" $item) "path" $path) "rule" $inner) -}}
  {{- end -}}
{{- else if not $rule.pattern -}}
  {{- fail (printf "%s must be a section of 'key: value' lines" .path) -}}
{{- else -}}
  {{- $text := kindIs "string" .value | ternary .value (toJson .value) | trim -}}
  {{- $time := `(NUMBER|(NUMBER\s*(ms|milliseconds?|s|secs?|seconds?|m|mins?|minutes?|h|hr|hours?|d|days?)\s*)+)` -}}
  {{- $pattern := $rule.pattern | replace "TIME" $time | replace "NUMBER" `(\d+\.?\d*(e[+-]?\d+)?|\.\d+)` | replace "OFF" "off|false|no|none|never" -}}
  {{- /* Only the pod knows what a variable holds. */ -}}
  {{- $deferred := and (contains "${" $text) (not $rule.strict) -}}
  {{- if not (or $deferred (regexMatch (printf "(?i)^(%s)$" $pattern) $text)) -}}
    {{- fail (printf "%s%s is not valid: %s" .path ($rule.secret | default false | ternary "" (printf ": %s" $text)) $rule.advice) -}}
  {{- end -}}
  {{- if and $rule.file (not $deferred) -}}
    {{- include "unbroken.checkFile" (set (omit .) "value" $text) -}}
  {{- end -}}
{{- end -}}
{{- end -}}

{{/* A file outside the configuration's folder may come with the image, or from an injector. */}}
{{- define "unbroken.checkFile" -}}
{{- $file := regexMatch "^[/~]" .value | ternary .value (print "/etc/unbroken/" .value) | clean -}}
{{- $found := or (not (hasPrefix "/etc/unbroken/" $file)) (hasKey .Values.keys (trimPrefix "/etc/unbroken/keys/" $file)) -}}
{{- $found = or $found (and .Values.accessToken (eq $file "/etc/unbroken/access-token")) -}}
{{- range .Values.extraVolumeMounts -}}
  {{- $found = or $found (hasPrefix (print (clean .mountPath) "/") (print $file "/")) -}}
{{- end -}}
{{- if not $found -}}
  {{- $known := keys .Values.keys | sortAlpha | join ", " | default "none" -}}
  {{- fail (printf "%s names no file of the pod; write keys/NAME with a NAME from keys (there are: %s), or a path from extraVolumeMounts" .path $known) -}}
{{- end -}}
{{- end -}}
