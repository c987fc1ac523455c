# Values for the prometheus-adapter Helm chart: a request's mean wait in each pod. An idle pod gives 0, not NaN.
# A pipeline, which has no device, is left out: its wait is the sum of its stages', which count already.
rules:
  custom:
    - seriesQuery: serrate_ready{namespace!="",pod!=""}
      resources:
        overrides:
          namespace: {resource: namespace}
          pod: {resource: pod}
      name: {matches: ^serrate_ready$, as: serrate_queue_milliseconds}
      metricsQuery: >-
        1000 * sum by (<<.GroupBy>>) (rate(serrate_stage_duration_seconds_sum{stage="queue",<<.LabelMatchers>>}[1m])
        unless on (model, version) serrate_model_info{device="none",<<.LabelMatchers>>})
        / (sum by (<<.GroupBy>>) (rate(serrate_stage_duration_seconds_count{stage="queue",<<.LabelMatchers>>}[1m])
        unless on (model, version) serrate_model_info{device="none",<<.LabelMatchers>>}) > 0)
        or 0 * sum by (<<.GroupBy>>) (serrate_ready{<<.LabelMatchers>>})
