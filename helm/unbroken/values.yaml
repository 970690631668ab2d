# gateway: a Deployment behind a Service.
# sidecar: only the configuration and monitoring, for a chart that includes "unbroken.sidecar" in its pods.
mode: gateway

# No image is published: docs/kubernetes.md shows how to build and push one.
image:
  repository: unbroken
  tag: ""  # the chart's appVersion if empty
  digest: ""  # wins over the tag
  pullPolicy: IfNotPresent

# The proxy's configuration file. Pods reload it without a restart.
# Without `routes`, it serves anthropic, openai and gemini. It becomes a ConfigMap, so it may hold no secret.
config: {}

# Keys from existing Secrets. `openai: {name: provider-keys, key: openai}` becomes the file keys/openai,
# which an upstream in `config` names with `api_key_file: keys/openai`.
keys: {}

# The token that clients must send, as {name, key} of an existing Secret. A gateway with keys needs one,
# or named callers in `config`, like `access_tokens: {ci: {file: keys/ci}}`.
accessToken: {}

# Where the journal goes; without either setting, each pod has its own until it is deleted.
redis:
  # {name, key} of an existing Secret that holds a redis:// URL.
  url: {}
  # Or run a single Redis beside the gateway, with no password and no persistence.
  enabled: false
  image: redis:7.4-alpine
  maxMemoryMiB: 256

# How long running streams may go on after SIGTERM. A gateway's grace period follows from it.
drainSeconds: 600

# More variables for the proxy, such as OTEL_EXPORTER_OTLP_ENDPOINT or HTTPS_PROXY.
env: []
# Whole Secrets or ConfigMaps as variables, which `config` can use as ${NAME}.
envFrom: []

# More volumes, such as a private CA's certificate, and where the proxy gets them.
extraVolumes: []
extraVolumeMounts: []

resources:
  requests: {cpu: 100m, memory: 128Mi}
  # Room for kept requests (512 MiB by default), held answers and resumable responses (256 MiB each).
  limits: {memory: 2Gi}

securityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  readOnlyRootFilesystem: true
  allowPrivilegeEscalation: false
  capabilities: {drop: [ALL]}
  seccompProfile: {type: RuntimeDefault}

# These need the Prometheus Operator.
monitoring:
  # none, PodMonitor or ServiceMonitor. Only a PodMonitor finds sidecars.
  monitor: none
  interval: 30s
  # The alerts cover every proxy that Prometheus scrapes, so one release is enough.
  rules: false
  # What your Prometheus selects monitors and rules by.
  labels: {}

fullnameOverride: ""

# The rest is for the gateway only.

replicas: 2

# For the gateway's pods and its Redis, such as {fsGroup: 10001}. The values in securityContext win over it.
podSecurityContext: {}

autoscaling:
  enabled: false
  minReplicas: 2
  maxReplicas: 10
  # Per pod. A proxy uses one core at most.
  cpu: 500m

disruptionBudget:
  enabled: true
  maxUnavailable: 1

service:
  type: ClusterIP
  port: 8741
  annotations: {}

# Completes the Service's names in allowed_hosts.
clusterDomain: cluster.local

networkPolicy:
  enabled: true
  # Who may use the proxy: by default the pods of its namespace. An empty list admits nobody.
  clients:
    - podSelector: {}
  # Who may read probes and metrics: by default the pods of every namespace.
  scrapers:
    - namespaceSelector: {}
  # Egress rules, which must allow DNS and the providers. With none, egress is open.
  egress: []

# If empty, replicas spread over nodes and zones where they can.
topologySpreadConstraints: []
affinity: {}
nodeSelector: {}
tolerations: []
priorityClassName: ""
serviceAccountName: ""
imagePullSecrets: []
podLabels: {}
podAnnotations: {}
