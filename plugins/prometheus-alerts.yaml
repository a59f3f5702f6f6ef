# Prometheus alert rules for surehand. docs/guides/metrics.md says what each one means.
groups:
  - name: surehand
    rules:
      - alert: SurehandDown
        expr: up == 0 and on (job, instance) last_over_time(surehand_loads_total[1d])
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not answer scrapes."
          description: Check that the server is running, and read the end of its log.

      - alert: SurehandNoWorker
        expr: surehand_workers_ready == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.model }} has no ready worker on {{ $labels.instance }}."
          description: The model is still loading or cannot load. The log has the cause.

      - alert: SurehandServerErrors
        expr: |
          sum by (job, model) (rate(surehand_requests_total{code=~"model_failed|out_of_memory|worker_died|internal_error|not_ready|deadline_exceeded"}[5m]))
            / sum by (job, model) (rate(surehand_requests_total[5m])) > 0.05
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.model }} fails {{ $value | humanizePercentage }} of its requests."
          description: The log has each failed request's id and code, and the handler's traceback.

      - alert: SurehandOverloaded
        expr: |
          sum by (job, model) (rate(surehand_requests_total{code="queue_full"}[5m]))
            / sum by (job, model) (rate(surehand_requests_total[5m])) > 0.01
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model }} refuses {{ $value | humanizePercentage }} of its requests with a 429."
          description: Add workers or replicas, or have callers send less.

      - alert: SurehandLongWaits
        expr: histogram_quantile(0.95, sum by (job, model, le) (rate(surehand_queue_seconds_bucket[5m]))) > 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "One request in 20 waits over {{ $value | humanizeDuration }} for {{ $labels.model }} to start on it."
          description: Add workers or replicas, or look for a slow preprocess.

      - alert: SurehandWorkerRestarts
        expr: round(sum by (job, model) (increase(surehand_restarts_total[15m]))) >= 3
        labels: {severity: warning}
        annotations:
          summary: "Workers of {{ $labels.model }} were replaced {{ $value }} times in 15 minutes."
          description: The label cause of surehand_restarts_total says why, and the log has the stacks.

      - alert: SurehandLoadFailed
        expr: sum by (job, model) (increase(surehand_loads_total{outcome="failed"}[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model }} failed to load."
          description: The log has the cause. If this was a new version, the old one is still answering.

      - alert: SurehandPrecisionFallback
        expr: sum by (job, model) (increase(surehand_audit_fallbacks_total[1h])) > 0
        labels: {severity: warning}
        annotations:
          summary: "A worker of {{ $labels.model }} has fallen back to float32, which is slower."
          description: Its lower precision changed too many answers. Run surehand tune on recent inputs.
