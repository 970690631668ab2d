apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "unbroken.metadata" . | nindent 2 }}
data:
  unbroken.yaml: |
    {{- include "unbroken.config" . | nindent 4 }}
