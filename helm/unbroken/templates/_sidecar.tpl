{{/*
For a chart that depends on this one with `mode: sidecar`. Pass each template `.Subcharts.unbroken`;
helm/example shows where they go, together with "unbroken.volumes".
*/}}

{{/* An item of `initContainers`. */}}
{{- define "unbroken.sidecar" -}}
{{- if ne .Values.mode "sidecar" -}}
  {{- fail "unbroken.sidecar needs the value unbroken.mode: sidecar, and .Subcharts.unbroken as its argument" -}}
{{- end -}}
- restartPolicy: Always
  {{- include "unbroken.container" . | nindent 2 }}
{{- end -}}

{{/* Items of the agent's `env`: a base URL for each route that is named after an SDK's provider. */}}
{{- define "unbroken.sidecar.env" -}}
{{- $routes := include "unbroken.routes" . | fromYaml -}}
{{- if hasKey $routes "anthropic" }}
- {name: ANTHROPIC_BASE_URL, value: "http://127.0.0.1:8741/anthropic"}
{{- end }}
{{- if hasKey $routes "openai" }}
- {name: OPENAI_BASE_URL, value: "http://127.0.0.1:8741/openai/v1"}
{{- end }}
{{- if hasKey $routes "gemini" }}
- {name: GOOGLE_GEMINI_BASE_URL, value: "http://127.0.0.1:8741/gemini"}
{{- end }}
{{- end -}}

{{/* The pod label that the PodMonitor looks for. */}}
{{- define "unbroken.sidecar.labels" -}}
unbroken-sidecar: {{ include "unbroken.name" . | quote }}
{{- end -}}
