# A llama-server behind Claude Code and Codex. It speaks Messages and Responses itself, so nothing is translated.
# Tool calls need --jinja, and the context must hold an agent's prompt, which alone is 35 to 50 KB.
#   llama-server --model MODEL.gguf --jinja --ctx-size 65536
#   unbroken run --config config/local-fallback.yaml -- claude
routes:
  anthropic:
    upstreams:
      - url: https://api.anthropic.com
      - &local
        url: http://127.0.0.1:8080
        name: local
        model: local
        timeouts:
          silence: 20m       # reading a long prompt on a CPU sends no bytes
          progress: 30m

  openai:
    upstreams:
      - url: https://api.openai.com
      - *local
