groups:
  - name: unbroken
    rules:
      # A breaker stays open until a request probes it, so only one that keeps reopening counts.
      - alert: UnbrokenBreakerOpen
        expr: |
          max by (namespace, job, route, upstream) (
            unbroken_breaker_state > 0 and increase(unbroken_breaker_openings_total[2m]) > 0
          )
        for: 3m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.upstream }} keeps failing on route {{ $labels.route }}."
          runbook: Check the provider's status and the pod's egress; a second upstream on the route would take the traffic.

      - alert: UnbrokenUnrecoveredCuts
        expr: |
          sum by (namespace, job, route) (increase(unbroken_requests_total{outcome="failed"}[10m])) >= 3
          and
          sum by (namespace, job, route) (increase(unbroken_requests_total{outcome="failed"}[10m]))
            > 0.01 * sum by (namespace, job, route) (increase(unbroken_requests_total[10m]))
        labels: {severity: critical}
        annotations:
          summary: "Over 1% of the requests on route {{ $labels.route }} end in a fault that was not recovered."
          runbook: See unbroken_refusals_total by reason; committed calls for a wider hold, the others name the limit that was reached.

      # A short window for a busy route, and a long one for a quiet route.
      - alert: UnbrokenProviderRefusing
        expr: |
          (
            sum by (namespace, job, route) (increase(unbroken_requests_total{outcome="provider_error"}[10m])) >= 10
            and
            sum by (namespace, job, route) (increase(unbroken_requests_total{outcome="provider_error"}[10m]))
              > 0.9 * sum by (namespace, job, route) (increase(unbroken_requests_total{outcome!="rejected"}[10m]))
          )
          or
          (
            sum by (namespace, job, route) (increase(unbroken_requests_total{outcome="provider_error"}[1h])) >= 3
            and
            sum by (namespace, job, route) (increase(unbroken_requests_total{outcome="provider_error"}[1h]))
              > 0.9 * sum by (namespace, job, route) (increase(unbroken_requests_total{outcome!="rejected"}[1h]))
          )
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "The provider refuses nearly every request on route {{ $labels.route }}."
          runbook: See unbroken_provider_errors_total by status; 401 and 403 call for another key, 402 and 429 for credit, 404 for another model or URL.

      # A client whose WebSocket is refused goes on over HTTP, so those do not count.
      - alert: UnbrokenRejectingRequests
        expr: |
          (
            sum by (namespace, job) (increase(unbroken_rejections_total{reason!="websocket"}[10m])) >= 10
            and
            sum by (namespace, job) (increase(unbroken_rejections_total{reason!="websocket"}[10m]))
              > 0.9 * sum by (namespace, job) (increase(unbroken_requests_total[10m]))
          )
          or
          (
            sum by (namespace, job) (increase(unbroken_rejections_total{reason!="websocket"}[1h])) >= 3
            and
            sum by (namespace, job) (increase(unbroken_rejections_total{reason!="websocket"}[1h]))
              > 0.9 * sum by (namespace, job) (increase(unbroken_requests_total[1h]))
          )
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.job }} rejects nearly every request."
          runbook: See unbroken_rejections_total by reason; it names the token, host, route or limit that clients get wrong.

      # A job counts as a proxy's by its name, or for a day after one answered. Sidecars come and go.
      - alert: UnbrokenDown
        expr: |
          count by (namespace, job) (
            up{job=~"(.*[/-])?unbroken(-admin)?"} or last_over_time(unbroken_build_info{unbroken_sidecar=""}[1d])
          )
          unless count by (namespace, job) (unbroken_build_info)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "No proxy of {{ $labels.job }} answers."
          runbook: Look at its pods or service, and their last log lines; a proxy cannot start with a configuration that it refuses.

      - alert: UnbrokenRetryStorm
        expr: |
          sum by (namespace, job, route) (increase(unbroken_attempts_total[5m]))
            > 1.5 * sum by (namespace, job, route) (increase(unbroken_requests_total{outcome!~"rejected|replayed"}[5m]))
          and
          sum by (namespace, job, route) (increase(unbroken_attempts_total{result="cut"}[5m])) >= 20
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Requests on route {{ $labels.route }} take more than 1.5 attempts each."
          runbook: See unbroken_cuts_total by cause; regenerated output is billed twice, and retry.regenerations caps it.

      - alert: UnbrokenJournalFailing
        expr: sum by (namespace, job, instance) (increase(unbroken_journal_errors_total[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot write its journal."
          runbook: Streams go on, but are not recorded; check the journal's volume or Redis, and the proxy's log.

      - alert: UnbrokenConfigRefused
        expr: increase(unbroken_config_reloads_total{result="refused"}[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} refused a new configuration, and kept the old one."
          runbook: The proxy's log has the file, line and key; correct it soon, since a new pod cannot start with it.
