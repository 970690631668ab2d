# promtool test rules config/prometheus/alerts.test.yaml
# In each test a few routes, jobs or instances must alert, and the others come close without alerting.
rule_files: [alerts.yaml]

tests:
  - name: a breaker that keeps reopening alerts, and one that nobody probes or that closed does not
    interval: 1m
    input_series:
      - {series: 'unbroken_breaker_state{route="down", upstream="a"}', values: 2x10}
      - {series: 'unbroken_breaker_openings_total{route="down", upstream="a"}', values: 0+2x10}
      - {series: 'unbroken_breaker_state{route="unused", upstream="a"}', values: 0 2x9}
      - {series: 'unbroken_breaker_openings_total{route="unused", upstream="a"}', values: 0 1x9}
      - {series: 'unbroken_breaker_state{route="closed", upstream="a"}', values: 2 2 2 0x7}
      - {series: 'unbroken_breaker_openings_total{route="closed", upstream="a"}', values: 0+1x10}
    alert_rule_test:
      - {alertname: UnbrokenBreakerOpen, eval_time: 3m}
      - alertname: UnbrokenBreakerOpen
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning, route: down, upstream: a}
            exp_annotations:
              summary: a keeps failing on route down.
              runbook: Check the provider's status and the pod's egress; a second upstream on the route would take the traffic.

  - name: failures alert when they are both several and over one in a hundred
    interval: 1m
    input_series:
      - {series: 'unbroken_requests_total{route="cut", outcome="failed"}', values: 0+1x10}
      - {series: 'unbroken_requests_total{route="cut", outcome="ok"}', values: 0+50x10}
      - {series: 'unbroken_requests_total{route="busy", outcome="failed"}', values: 0+1x10}
      - {series: 'unbroken_requests_total{route="busy", outcome="ok"}', values: 0+200x10}
      - {series: 'unbroken_requests_total{route="quiet", outcome="failed"}', values: 0x5 1x5}
      - {series: 'unbroken_requests_total{route="saved", outcome="recovered"}', values: 0+50x10}
    alert_rule_test:
      - alertname: UnbrokenUnrecoveredCuts
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: critical, route: cut}
            exp_annotations:
              summary: Over 1% of the requests on route cut end in a fault that was not recovered.
              runbook: See unbroken_refusals_total by reason; committed calls for a wider hold, the others name the limit that was reached.

  - name: an hour of 401s alerts on a busy route and on a quiet one, and ordinary traffic or none does not
    interval: 1m
    input_series:
      - {series: 'unbroken_requests_total{route="busy", outcome="ok"}', values: 0+50x60 3000x60}
      - {series: 'unbroken_requests_total{route="busy", outcome="provider_error"}', values: 0x60 50+50x60}
      - {series: 'unbroken_requests_total{route="quiet", outcome="provider_error"}', values: 0x69 1x14 2x14 3x14 4x14}
      - {series: 'unbroken_requests_total{route="ordinary", outcome="ok"}', values: 0+20x130}
      - {series: 'unbroken_requests_total{route="ordinary", outcome="provider_error"}', values: 0+5x130}
      - {series: 'unbroken_requests_total{route="one_typo", outcome="provider_error"}', values: 0x99 1x30}
      - {series: 'unbroken_requests_total{route="idle", outcome="ok"}', values: 0x130}
      - {series: 'unbroken_requests_total{route="idle", outcome="provider_error"}', values: 0x130}
    alert_rule_test:
      - {alertname: UnbrokenProviderRefusing, eval_time: 60m}
      - alertname: UnbrokenProviderRefusing
        eval_time: 75m
        exp_alerts:
          - &busy
            exp_labels: {severity: critical, route: busy}
            exp_annotations:
              summary: The provider refuses nearly every request on route busy.
              runbook: &refusing See unbroken_provider_errors_total by status; 401 and 403 call for another key, 402 and 429 for credit, 404 for another model or URL.
      - alertname: UnbrokenProviderRefusing
        eval_time: 120m
        exp_alerts:
          - *busy
          - exp_labels: {severity: critical, route: quiet}
            exp_annotations:
              summary: The provider refuses nearly every request on route quiet.
              runbook: *refusing

  - name: an hour of rejections alerts, and a few among ordinary traffic, WebSockets or no traffic do not
    interval: 1m
    input_series:
      - {series: 'unbroken_requests_total{job="locked", outcome="rejected"}', values: 0+30x60}
      - {series: 'unbroken_rejections_total{job="locked", reason="access_token"}', values: 0+30x60}
      - {series: 'unbroken_requests_total{job="quiet", outcome="rejected"}', values: 0x9 1x14 2x14 3x14 4x14}
      - {series: 'unbroken_rejections_total{job="quiet", reason="host"}', values: 0x9 1x14 2x14 3x14 4x14}
      - {series: 'unbroken_requests_total{job="ordinary", outcome="ok"}', values: 0+20x60}
      - {series: 'unbroken_requests_total{job="ordinary", outcome="rejected"}', values: 0+5x60}
      - {series: 'unbroken_rejections_total{job="ordinary", reason="unknown_route"}', values: 0+5x60}
      - {series: 'unbroken_requests_total{job="sockets", outcome="rejected"}', values: 0+2x60}
      - {series: 'unbroken_rejections_total{job="sockets", reason="websocket"}', values: 0+2x60}
      - {series: 'unbroken_requests_total{job="idle", outcome="rejected"}', values: 0x60}
      - {series: 'unbroken_rejections_total{job="idle", reason="host"}', values: 0x60}
    alert_rule_test:
      - alertname: UnbrokenRejectingRequests
        eval_time: 60m
        exp_alerts:
          - exp_labels: {severity: critical, job: locked}
            exp_annotations:
              summary: locked rejects nearly every request.
              runbook: &rejecting See unbroken_rejections_total by reason; it names the token, host, route or limit that clients get wrong.
          - exp_labels: {severity: critical, job: quiet}
            exp_annotations:
              summary: quiet rejects nearly every request.
              runbook: *rejecting

  - name: a proxy that died, vanished or never started alerts, and a restart, a replica, a sidecar or a stranger does not
    interval: 1m
    input_series:
      - {series: 'up{job="died"}', values: 1x9 0x60}
      - {series: 'unbroken_build_info{job="died"}', values: 1x9 stale}
      - {series: 'unbroken_build_info{job="vanished"}', values: 1x9 stale}
      - {series: 'up{job="agents/unbroken"}', values: 0x70}
      - {series: 'up{job="unbroken", instance="a"}', values: 1x70}
      - {series: 'unbroken_build_info{job="unbroken", instance="a"}', values: 1x70}
      - {series: 'up{job="unbroken", instance="b"}', values: 1x9 0x60}
      - {series: 'unbroken_build_info{job="unbroken", instance="b"}', values: 1x9 stale}
      - {series: 'unbroken_build_info{job="restarting"}', values: 1x67 stale _x2 1}
      - {series: 'unbroken_build_info{job="agent-unbroken", unbroken_sidecar="agent-unbroken"}', values: 1x9 stale}
      - {series: 'up{job="node"}', values: 0x70}
    alert_rule_test:
      - alertname: UnbrokenDown
        eval_time: 70m
        exp_alerts:
          - exp_labels: {severity: critical, job: died}
            exp_annotations:
              summary: No proxy of died answers.
              runbook: &down Look at its pods or service, and their last log lines; a proxy cannot start with a configuration that it refuses.
          - exp_labels: {severity: critical, job: vanished}
            exp_annotations: {summary: No proxy of vanished answers., runbook: *down}
          - exp_labels: {severity: critical, job: agents/unbroken}
            exp_annotations: {summary: No proxy of agents/unbroken answers., runbook: *down}

  - name: many retries alert, and neither a few nor a small share does
    interval: 1m
    input_series:
      - {series: 'unbroken_requests_total{route="storm", outcome="recovered"}', values: 0+10x12}
      - {series: 'unbroken_requests_total{route="storm", outcome="rejected"}', values: 0+100x12}
      - {series: 'unbroken_attempts_total{route="storm", result="answered"}', values: 0+10x12}
      - {series: 'unbroken_attempts_total{route="storm", result="cut"}', values: 0+10x12}
      - {series: 'unbroken_requests_total{route="busy", outcome="ok"}', values: 0+100x12}
      - {series: 'unbroken_attempts_total{route="busy", result="answered"}', values: 0+100x12}
      - {series: 'unbroken_attempts_total{route="busy", result="cut"}', values: 0+10x12}
      - {series: 'unbroken_requests_total{route="quiet", outcome="recovered"}', values: 0+1x12}
      - {series: 'unbroken_attempts_total{route="quiet", result="cut"}', values: 0+2x12}
    alert_rule_test:
      - {alertname: UnbrokenRetryStorm, eval_time: 4m}
      - alertname: UnbrokenRetryStorm
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: warning, route: storm}
            exp_annotations:
              summary: Requests on route storm take more than 1.5 attempts each.
              runbook: See unbroken_cuts_total by cause; regenerated output is billed twice, and retry.regenerations caps it.

  - name: a journal that keeps failing alerts, and a single error does not
    interval: 1m
    input_series:
      - {series: 'unbroken_journal_errors_total{instance="full"}', values: 0+1x15}
      - {series: 'unbroken_journal_errors_total{instance="once"}', values: 0x9 1x6}
    alert_rule_test:
      - alertname: UnbrokenJournalFailing
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: warning, instance: full}
            exp_annotations:
              summary: full cannot write its journal.
              runbook: Streams go on, but are not recorded; check the journal's volume or Redis, and the proxy's log.

  - name: a refused configuration alerts, and an applied one does not
    interval: 1m
    input_series:
      - {series: 'unbroken_config_reloads_total{instance="typo", result="refused"}', values: 0 0 1x3}
      - {series: 'unbroken_config_reloads_total{instance="fine", result="applied"}', values: 0 0 1x3}
    alert_rule_test:
      - alertname: UnbrokenConfigRefused
        eval_time: 4m
        exp_alerts:
          - exp_labels: {severity: warning, instance: typo, result: refused}
            exp_annotations:
              summary: typo refused a new configuration, and kept the old one.
              runbook: The proxy's log has the file, line and key; correct it soon, since a new pod cannot start with it.
