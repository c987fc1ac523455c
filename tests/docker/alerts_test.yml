# For `promtool test rules`. Each alert has a series that must fire it, and a near miss that must not.
rule_files: [../../docker/prometheus/alerts.yml]
evaluation_interval: 1m

tests:
  - name: a server that stays down pages, and one that restarts does not
    interval: 1m
    input_series:
      - {series: 'up{job="serrate", instance="a"}', values: 1 0 0 0}
      - {series: 'up{job="serrate", instance="b"}', values: 1 1 1 0}
      - {series: 'up{job="other", instance="c"}', values: 0 0 0 0}
    alert_rule_test:
      - alertname: SerrateDown
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: page, job: serrate, instance: a}
            exp_annotations: {summary: "Prometheus can't scrape a."}

  - name: having no server at all pages
    interval: 1m
    alert_rule_test:
      - alertname: SerrateDown
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: page, job: serrate}
            exp_annotations: {summary: "Prometheus can't scrape any serrate."}

  - name: a server may take some minutes to load
    interval: 1m
    input_series:
      - {series: 'serrate_ready{instance="a"}', values: 0x6}
      - {series: 'serrate_ready{instance="b"}', values: 1 1 0x4}
    alert_rule_test:
      - alertname: SerrateNotReady
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: page, instance: a}
            exp_annotations: {summary: "a is not ready. Its /health/ready says why."}

  - name: failures and overload are told apart, model by model, and neither blames the callers
    interval: 1m
    input_series:
      - {series: 'serrate_requests_total{model="failing", status="200"}', values: 0+980x30}
      - {series: 'serrate_requests_total{model="failing", status="500"}', values: 0+20x30}
      - {series: 'serrate_requests_total{model="flooded", status="200"}', values: 0+500x30}
      - {series: 'serrate_requests_total{model="flooded", status="429"}', values: 0+250x30}
      - {series: 'serrate_requests_total{model="flooded", status="499"}', values: 0+250x30}
      - {series: 'serrate_requests_total{model="fine", status="200"}', values: 0+950x30}
      - {series: 'serrate_requests_total{model="fine", status="422"}', values: 0+40x30}
      - {series: 'serrate_requests_total{model="fine", status="429"}', values: 0+5x30}
      - {series: 'serrate_requests_total{model="fine", status="500"}', values: 0+5x30}
    alert_rule_test:
      - alertname: SerrateFailingRequests
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: page, model: failing}
            exp_annotations: {summary: "2% of requests to failing get a 5xx."}
      - alertname: SerrateOverloaded
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: page, model: flooded}
            exp_annotations: {summary: "25% of requests to flooded get 429. Add capacity."}
      - {alertname: SerrateRejectingRequests, eval_time: 30m}

  - name: many invalid requests make a ticket
    interval: 1m
    input_series:
      - {series: 'serrate_requests_total{model="ranker", status="200"}', values: 0+90x20}
      - {series: 'serrate_requests_total{model="ranker", status="422"}', values: 0+5x20}
      - {series: 'serrate_requests_total{status="404"}', values: 0+5x20}
    alert_rule_test:
      - alertname: SerrateRejectingRequests
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: ticket}
            exp_annotations: {summary: "10% of requests are invalid. Do callers and model agree on the features?"}

  - name: a feed's stages do not hide its invalid requests
    interval: 1m
    input_series:
      - {series: 'serrate_requests_total{model="feed", status="200"}', values: 0+90x20}
      - {series: 'serrate_requests_total{model="feed", status="422"}', values: 0+10x20}
      - {series: 'serrate_requests_total{model="retrieval", status="200"}', values: 0+90x20}
      - {series: 'serrate_requests_total{model="ranker", status="200"}', values: 0+90x20}
      - {series: 'serrate_pipeline_stage_duration_seconds_count{model="feed", stage="1"}', values: 0+90x20}
      - {series: 'serrate_pipeline_stage_duration_seconds_count{model="feed", stage="2"}', values: 0+90x20}
    alert_rule_test:
      - alertname: SerrateRejectingRequests
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: ticket}
            exp_annotations: {summary: "10% of requests are invalid. Do callers and model agree on the features?"}

  - name: two slow requests in a hundred page, and one in two hundred does not
    interval: 1m
    input_series:
      - {series: 'serrate_request_duration_seconds_bucket{model="slow", le="1"}', values: 0+98x15}
      - {series: 'serrate_request_duration_seconds_bucket{model="slow", le="2.5"}', values: 0+100x15}
      - {series: 'serrate_request_duration_seconds_bucket{model="slow", le="+Inf"}', values: 0+100x15}
      - {series: 'serrate_request_duration_seconds_bucket{model="fine", le="1"}', values: 0+199x15}
      - {series: 'serrate_request_duration_seconds_bucket{model="fine", le="2.5"}', values: 0+200x15}
      - {series: 'serrate_request_duration_seconds_bucket{model="fine", le="+Inf"}', values: 0+200x15}
    alert_rule_test:
      - alertname: SerrateSlow
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: page, model: slow}
            exp_annotations: {summary: "The p99 of slow is 1.75s. The dashboard shows which stage."}

  - name: a broken version makes one ticket for all servers, and one that is being copied makes none
    interval: 1m
    input_series:
      - {series: 'serrate_model_load_failed{instance="a", model="ranker", version="8"}', values: 1x12}
      - {series: 'serrate_model_load_failed{instance="b", model="ranker", version="8"}', values: 1x12}
      - {series: 'serrate_model_load_failed{instance="a", model="ranker", version="9"}', values: _x9 1x3}
    alert_rule_test:
      - alertname: SerrateVersionBroken
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: ticket, model: ranker, version: "8"}
            exp_annotations: {summary: "ranker/8 can't be used. /models says why."}

  - name: three restarts make a ticket, and two do not
    interval: 1m
    input_series:
      - {series: 'serrate_process_restarts_total{instance="a", process="worker-0"}', values: 0x9 1 2x5}
      - {series: 'serrate_process_restarts_total{instance="a", process="worker-1"}', values: 0x9 1x6}
      - {series: 'serrate_process_restarts_total{instance="b", process="worker-0"}', values: 0x9 1 2x5}
    alert_rule_test:
      - alertname: SerrateProcessesRestarting
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: ticket, instance: a}
            exp_annotations: {summary: "a keeps replacing its processes. Its log says why."}

  - name: a full GPU makes a ticket
    interval: 1m
    input_series:
      - {series: 'serrate_gpu_memory_used_bytes{instance="a", device="cuda:0"}', values: 98x16}
      - {series: 'serrate_gpu_memory_total_bytes{instance="a", device="cuda:0"}', values: 100x16}
      - {series: 'serrate_gpu_memory_used_bytes{instance="a", device="cuda:1"}', values: 92x16}
      - {series: 'serrate_gpu_memory_total_bytes{instance="a", device="cuda:1"}', values: 100x16}
    alert_rule_test:
      - alertname: SerrateGpuMemoryFull
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: ticket, instance: a, device: "cuda:0"}
            exp_annotations: {summary: "cuda:0 of a is nearly full, so large batches may fail."}

  - name: NaN pages for a version with traffic, and not for a shadow
    interval: 1m
    input_series:
      - {series: 'serrate_nonfinite_scores_total{model="m", version="1", output="y"}', values: 0+5x10}
      - {series: 'serrate_nonfinite_scores_total{model="m", version="2", output="y"}', values: 0+5x10}
      - {series: 'serrate_nonfinite_scores_total{model="m", version="1", output="z"}', values: 0x10}
      - {series: 'serrate_score_count{model="m", version="1", output="y"}', values: 0x10}
      - {series: 'serrate_score_count{model="m", version="2", output="y"}', values: 0x10}
      - {series: 'serrate_score_count{model="m", version="1", output="z"}', values: 0+5x10}
      - {series: 'serrate_model_traffic_share{model="m", version="1"}', values: 1x10}
      - {series: 'serrate_model_traffic_share{model="m", version="2"}', values: 0x10}
    alert_rule_test:
      - alertname: SerrateNonFiniteScores
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: page, model: m, version: "1", output: "y"}
            exp_annotations: {summary: "m/1 gives NaN or infinity for y."}

  - name: NaN pages for a version that only a pipeline uses, and not for that model's shadow
    interval: 1m
    input_series:
      - {series: 'serrate_nonfinite_scores_total{model="m", version="1", output="y"}', values: 0+5x10}
      - {series: 'serrate_nonfinite_scores_total{model="m", version="2", output="y"}', values: 0+5x10}
      - {series: 'serrate_score_count{model="m", version="1", output="y"}', values: 0x10}
      - {series: 'serrate_score_count{model="m", version="2", output="y"}', values: 0x10}
      - {series: 'serrate_model_traffic_share{model="m", version="1"}', values: 0x10}
      - {series: 'serrate_model_traffic_share{model="m", version="2"}', values: 0x10}
      - {series: 'serrate_requests_total{model="m", version="1", status="200"}', values: 0+5x10}
      - {series: 'serrate_pipeline_stage_duration_seconds_count{model="feed", stage_model="m"}', values: 0+5x10}
    alert_rule_test:
      - alertname: SerrateNonFiniteScores
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: page, model: m, version: "1", output: "y"}
            exp_annotations: {summary: "m/1 gives NaN or infinity for y."}

  - name: a mean score that doubled since yesterday makes a ticket
    interval: 5m
    input_series:
      - {series: 'serrate_score_count{model="m", output="y"}', values: 0+100x330}
      - {series: 'serrate_score_sum{model="m", output="y"}', values: 0+10x299 3000+20x30}
      - {series: 'serrate_score_count{model="m", output="z"}', values: 0+100x330}
      - {series: 'serrate_score_sum{model="m", output="z"}', values: 0+10x330}
    alert_rule_test:
      - alertname: SerrateScoresShifted
        eval_time: 27h
        exp_alerts:
          - exp_labels: {severity: ticket, model: m, output: "y"}
            exp_annotations: {summary: "The mean y of m is over 30% away from yesterday's."}

  - name: audits that keep disagreeing page, and one that does, or many that are shed, do not
    interval: 1m
    input_series:
      - {series: 'serrate_audits_total{model="m", version="1", outcome="disagreed"}', values: 0x30 1 2 3x28}
      - {series: 'serrate_audits_total{model="m", version="2", outcome="disagreed"}', values: 0x30 1x30}
      - {series: 'serrate_audits_total{model="m", version="2", outcome="shed"}', values: 0+50x60}
    alert_rule_test:
      - alertname: SerrateAuditsDisagree
        eval_time: 1h
        exp_alerts:
          - exp_labels: {severity: page, model: m, version: "1"}
            exp_annotations: {summary: "m/1 gives other scores than its exported graph. See the log."}
