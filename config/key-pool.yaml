# Several keys for one provider. One that is rate-limited, spent or revoked is passed over until its reset.
# Prompt caches belong to an organisation, so a change to another one's key starts cold.
routes:
  anthropic:
    upstreams:
      - url: https://api.anthropic.com
        name: first-key      # for headers, logs and metrics
        api_key: ${ANTHROPIC_KEY_1}
      - url: https://api.anthropic.com
        name: second-key
        api_key: ${ANTHROPIC_KEY_2}
