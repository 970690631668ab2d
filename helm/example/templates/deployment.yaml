apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ .Release.Name | quote }}
spec:
  selector:
    matchLabels: {app: {{ .Release.Name | quote }}}
  template:
    metadata:
      labels:
        app: {{ .Release.Name | quote }}
        {{- include "unbroken.sidecar.labels" .Subcharts.unbroken | nindent 8 }}
    spec:
      # The agent's time to finish its turn. The sidecar is stopped only after it.
      terminationGracePeriodSeconds: 630
      initContainers:
        {{- include "unbroken.sidecar" .Subcharts.unbroken | nindent 8 }}
      containers:
        - name: agent
          image: {{ .Values.image | quote }}
          env:
            {{- include "unbroken.sidecar.env" .Subcharts.unbroken | nindent 12 }}
          securityContext:
            runAsNonRoot: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
      volumes:
        {{- include "unbroken.volumes" .Subcharts.unbroken | nindent 8 }}
