# Another vendor's API behind Claude. unbroken does not translate, but LiteLLM does.
#   litellm --config config/litellm/models.yaml --host 127.0.0.1
#   unbroken run --config config/litellm-fallback.yaml -- claude
routes:
  anthropic:
    upstreams:
      - url: https://api.anthropic.com
      - url: http://127.0.0.1:4000
        name: litellm
        model: stand-in      # its name in litellm/models.yaml
        api_key: ${LITELLM_MASTER_KEY}
