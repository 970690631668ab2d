image: registry.example.com/agent:1.0.0

unbroken:
  mode: sidecar
  image: {repository: registry.example.com/unbroken}
  config:
    defaults: {hold: all}
