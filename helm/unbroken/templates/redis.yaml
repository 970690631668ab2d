{{- if .Values.redis.enabled }}
{{- $selector := include "unbroken.redis.selector" . | fromYaml }}
{{- $metadata := dict "name" (include "unbroken.redis.name" .) "namespace" .Release.Namespace "labels" $selector }}
{{- $memory := int .Values.redis.maxMemoryMiB }}
apiVersion: apps/v1
kind: Deployment
metadata: {{ toJson $metadata }}
spec:
  replicas: 1
  {{- /* Two at once would split the journal. */}}
  strategy: {type: Recreate}
  selector:
    matchLabels: {{ toJson $selector }}
  template:
    metadata:
      labels: {{ toJson $selector }}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      {{- with .Values.imagePullSecrets }}
      imagePullSecrets: {{ toJson . }}
      {{- end }}
      {{- with .Values.podSecurityContext }}
      securityContext: {{ toJson . }}
      {{- end }}
      containers:
        - name: redis
          image: {{ .Values.redis.image | quote }}
          command: [redis-server]
          args: [--save, "", --protected-mode, "no", --maxmemory, "{{ $memory }}mb", --maxmemory-policy, allkeys-lru]
          ports:
            - {name: redis, containerPort: 6379}
          readinessProbe:
            tcpSocket: {port: redis}
          resources:
            requests: {cpu: 50m, memory: "{{ $memory }}Mi"}
            limits: {memory: "{{ mul $memory 2 }}Mi"}
          securityContext:
            {{- toYaml .Values.securityContext | nindent 12 }}
---
apiVersion: v1
kind: Service
metadata: {{ toJson $metadata }}
spec:
  selector: {{ toJson $selector }}
  ports:
    - {name: redis, port: 6379, targetPort: redis}
---
{{- /* It has no password, so this policy does not depend on networkPolicy.enabled. */}}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{ toJson $metadata }}
spec:
  podSelector:
    matchLabels: {{ toJson $selector }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 6379}]
      from:
        - podSelector:
            matchLabels:
              {{- include "unbroken.selector" . | nindent 14 }}
{{- end }}
