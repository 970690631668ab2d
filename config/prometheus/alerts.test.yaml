# promtool test rules config/prometheus/alerts.test.yaml
# In each test one route or instance must alert, and the others come close without alerting.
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
