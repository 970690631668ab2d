# Run with: unbroken serve --config config/minimal.yaml
# A route's name is the first segment of its base URL: http://127.0.0.1:8741/anthropic
routes:
  anthropic: https://api.anthropic.com
  openai: https://api.openai.com
