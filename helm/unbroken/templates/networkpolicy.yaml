{{- if and (eq .Values.mode "gateway") .Values.networkPolicy.enabled }}
{{- $policy := .Values.networkPolicy }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "unbroken.metadata" . | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "unbroken.selector" . | nindent 6 }}
  policyTypes: [Ingress{{ if $policy.egress }}, Egress{{ end }}]
  {{- /* A rule with an empty `from` would admit everyone. */}}
  ingress:
    {{- with $policy.clients }}
    - ports: [{port: 8741}]
      from: {{ toJson . }}
    {{- end }}
    {{- with $policy.scrapers }}
    - ports: [{port: 9741}]
      from: {{ toJson . }}
    {{- end }}
  {{- if $policy.egress }}
  egress:
    {{- toYaml $policy.egress | nindent 4 }}
    {{- if .Values.redis.enabled }}
    - ports: [{port: 6379}]
      to:
        - podSelector:
            matchLabels:
              {{- include "unbroken.redis.selector" . | nindent 14 }}
    {{- end }}
  {{- end }}
{{- end }}
