# LiteLLM's side of ../litellm-fallback.yaml. It takes the key that clients must send from LITELLM_MASTER_KEY.
model_list:
  - model_name: stand-in
    litellm_params:
      model: openai/gpt-5.5
      api_key: os.environ/OPENAI_API_KEY

litellm_settings:
  drop_params: true          # those of Claude's that the other API lacks

router_settings:             # unbroken retries, and knows what the client has by then
  num_retries: 0
  disable_cooldowns: true
