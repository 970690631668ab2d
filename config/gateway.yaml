# One proxy for a team. It holds the provider's key, and clients use the access token as theirs.
listen: 0.0.0.0:8741
admin_listen: 0.0.0.0:9741   # probes and metrics only
access_token: ${GATEWAY_TOKEN}
allowed_hosts: [llm.internal]

limits:
  request_size: 32MiB
  concurrent_requests: 2000

routes:
  anthropic:
    upstreams:
      - url: https://api.anthropic.com
        api_key: ${ANTHROPIC_API_KEY}
