# `page` means that callers are being hurt now. `ticket` can wait for the morning.
groups:
  - name: serrate
    rules:
      - alert: SerrateDown
        expr: up{job="serrate"} == 0 or absent(up{job="serrate"})
        for: 2m
        labels: {severity: page}
        annotations:
          summary: 'Prometheus can''t scrape {{ or $labels.instance "any serrate" }}.'

      - alert: SerrateNotReady
        expr: serrate_ready == 0
        for: 5m
        labels: {severity: page}
        annotations:
          summary: "{{ $labels.instance }} is not ready. Its /health/ready says why."

      - alert: SerrateFailingRequests
        expr: |
          sum by (job, model) (rate(serrate_requests_total{status=~"5.."}[5m]))
            / sum by (job, model) (rate(serrate_requests_total[5m])) > 0.01
        for: 5m
        labels: {severity: page}
        annotations:
          summary: '{{ $value | humanizePercentage }} of requests to {{ or $labels.model "no loaded model" }} get a 5xx.'

      - alert: SerrateOverloaded
        expr: |
          sum by (job, model) (rate(serrate_requests_total{status="429"}[5m]))
            / sum by (job, model) (rate(serrate_requests_total[5m])) > 0.01
        for: 5m
        labels: {severity: page}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests to {{ $labels.model }} get 429. Add capacity."

      # One second is the default of --target-ms. Put your own target here.
      - alert: SerrateSlow
        expr: |
          histogram_quantile(0.99, sum by (job, model, le) (rate(serrate_request_duration_seconds_bucket{model!=""}[5m])))
            > 1
        for: 10m
        labels: {severity: page}
        annotations:
          summary: "The p99 of {{ $labels.model }} is {{ $value | humanizeDuration }}. The dashboard shows which stage."

      # Against all traffic, since a request for an unknown model has no model of its own.
      # A pipeline's stages count as requests to their models, but no caller sent those.
      - alert: SerrateRejectingRequests
        expr: |
          sum by (job) (rate(serrate_requests_total{status=~"4..", status!~"429|499"}[5m]))
            / (
              sum by (job) (rate(serrate_requests_total[5m]))
                - sum by (job) (rate(serrate_pipeline_stage_duration_seconds_count[5m]))
              or sum by (job) (rate(serrate_requests_total[5m]))
            ) > 0.05
        for: 15m
        labels: {severity: ticket}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests are invalid. Do callers and model agree on the features?"

      - alert: SerrateVersionBroken
        expr: max by (job, model, version) (serrate_model_load_failed) == 1
        for: 10m
        labels: {severity: ticket}
        annotations:
          summary: '{{ $labels.model }}/{{ or $labels.version "versions.toml" }} can''t be used. /models says why.'

      - alert: SerrateProcessesRestarting
        expr: sum by (job, instance) (increase(serrate_process_restarts_total[15m])) > 2.5
        labels: {severity: ticket}
        annotations:
          summary: "{{ $labels.instance }} keeps replacing its processes. Its log says why."

      - alert: SerrateGpuMemoryFull
        expr: serrate_gpu_memory_used_bytes / serrate_gpu_memory_total_bytes > 0.97  # large tables take about 90% by design
        for: 15m
        labels: {severity: ticket}
        annotations:
          summary: "{{ $labels.device }} of {{ $labels.instance }} is nearly full, so large batches may fail."

      # Not for a shadow. A version that a pipeline names has callers even with no share of its model's traffic.
      - alert: SerrateNonFiniteScores
        expr: |
          sum by (job, model, version, output) (rate(serrate_nonfinite_scores_total[5m]))
            / sum by (job, model, version, output) (
              rate(serrate_nonfinite_scores_total[5m]) + rate(serrate_score_count[5m])
            ) > 0.001
            and on (job, model, version) (
              serrate_model_traffic_share > 0
              or rate(serrate_requests_total{status="200"}[5m]) > 0 and on (job, model) label_replace(
                sum by (job, stage_model) (rate(serrate_pipeline_stage_duration_seconds_count[5m])) > 0,
                "model", "$1", "stage_model", "(.*)"
              )
            )
        for: 2m
        labels: {severity: page}
        annotations:
          summary: "{{ $labels.model }}/{{ $labels.version }} gives NaN or infinity for {{ $labels.output }}."

      # Against the same hour yesterday, since traffic has a daily rhythm. It suits scores whose mean is not near 0.
      - alert: SerrateScoresShifted
        expr: |
          abs(
            sum by (job, model, output) (rate(serrate_score_sum[1h]))
              / sum by (job, model, output) (rate(serrate_score_count[1h]))
              / sum by (job, model, output) (rate(serrate_score_sum[1h] offset 1d))
              * sum by (job, model, output) (rate(serrate_score_count[1h] offset 1d))
            - 1
          ) > 0.3
        for: 30m
        labels: {severity: ticket}
        annotations:
          summary: "The mean {{ $labels.output }} of {{ $labels.model }} is over 30% away from yesterday's."

      # One or two may be a value that rounding put on the other side of a step in the model.
      - alert: SerrateAuditsDisagree
        expr: sum by (job, model, version) (increase(serrate_audits_total{outcome="disagreed"}[1h])) > 2.5
        labels: {severity: page}
        annotations:
          summary: "{{ $labels.model }}/{{ $labels.version }} gives other scores than its exported graph. See the log."
