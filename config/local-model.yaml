# llama.cpp or vLLM: text streams live, and a cut in it is continued from where it stopped.
routes:
  local:
    timeouts:
      silence: 20m           # reading a long prompt on a CPU sends no bytes
      progress: 30m
    upstreams:
      - url: http://127.0.0.1:8080
        continue: prefill
