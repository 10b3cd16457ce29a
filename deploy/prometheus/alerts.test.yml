# promtool test rules alerts.test.yml
# In each case the instance `bad` meets the alert's condition, and `good` nearly does.
rule_files: [alerts.yml]

tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="tilewire", instance="bad"}', values: 1 0x5}
      - {series: 'up{job="tilewire", instance="good"}', values: 1x3 0 1}
      - {series: 'up{job="another", instance="good"}', values: 0x6}
    alert_rule_test:
      - alertname: TilewireDown
        eval_time: 4m
        exp_alerts:
          - exp_labels: {severity: critical, job: tilewire, instance: bad}
            exp_annotations: {summary: bad does not answer scrapes.}

  - interval: 1m
    input_series:
      - {series: 'tilewire_worker_up{instance="bad", worker="1"}', values: 1 0x5}
      - {series: 'tilewire_worker_up{instance="good", worker="0"}', values: 1x3 0 1}
    alert_rule_test:
      - alertname: TilewireWorkerDown
        eval_time: 4m
        exp_alerts:
          - exp_labels: {severity: critical, instance: bad, worker: "1"}
            exp_annotations: {summary: Worker 1 of bad is not starting. The log has the cause.}

  - interval: 1m
    input_series:
      - {series: 'tilewire_restarts_total{instance="bad", process="worker"}', values: 0x13 1x2}
      - {series: 'tilewire_restarts_total{instance="good", process="worker"}', values: 0 1x15}
    alert_rule_test:
      - alertname: TilewireProcessFailed
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, instance: bad, process: worker}
            exp_annotations: {summary: bad replaced a failed worker process. A worker's state is lost with it.}

  - interval: 1m
    input_series:
      - {series: 'tilewire_requests_total{instance="bad", op="copy", status="200"}', values: 0+95x10}
      - {series: 'tilewire_requests_total{instance="bad", op="reduce", status="503"}', values: 0+5x10}
      - {series: 'tilewire_requests_total{instance="good", op="copy", status="422"}', values: 0+995x10}
      - {series: 'tilewire_requests_total{instance="good", op="copy", status="500"}', values: 0+5x10}
    alert_rule_test:
      - alertname: TilewireFailingRequests
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: critical, instance: bad}
            exp_annotations: {summary: bad fails 5% of requests.}

  - interval: 1m
    input_series:
      - {series: 'tilewire_requests_total{instance="bad", op="copy", status="429"}', values: 0+5x10}
      - {series: 'tilewire_requests_total{instance="good", op="copy", status="429"}', values: 0x8 500x2}
    alert_rule_test:
      - alertname: TilewireOverloaded
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, instance: bad}
            exp_annotations: {summary: bad keeps rejecting requests because its queue is full.}

  - interval: 1m
    input_series:
      - {series: 'tilewire_stage_duration_seconds_bucket{instance="bad", stage="queue", le="1.0"}', values: 0+95x15}
      - {series: 'tilewire_stage_duration_seconds_bucket{instance="bad", stage="queue", le="2.5"}', values: 0+100x15}
      - {series: 'tilewire_stage_duration_seconds_bucket{instance="bad", stage="queue", le="+Inf"}', values: 0+100x15}
      - {series: 'tilewire_stage_duration_seconds_bucket{instance="good", stage="kernel", le="2.5"}', values: 0x15}
      - {series: 'tilewire_stage_duration_seconds_bucket{instance="good", stage="kernel", le="+Inf"}', values: 0+9x15}
    alert_rule_test:
      - alertname: TilewireSlowQueue
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, instance: bad}
            exp_annotations: {summary: Over 1% of requests to bad wait more than a second for a worker.}

  - interval: 1m
    input_series:
      - {series: 'tilewire_requests_total{instance="bad", op="tensors", status="507"}', values: _x8 1 2}
      - {series: 'tilewire_requests_total{instance="good", op="tensors", status="507"}', values: 1 2x9}
    alert_rule_test:
      - alertname: TilewireOutOfMemory
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, instance: bad}
            exp_annotations: {summary: bad rejects requests for lack of device memory.}

  - interval: 1m
    input_series:
      - {series: 'tilewire_resident_bytes{instance="bad", worker="0", kind="tensor"}', values: 45x12}
      - {series: 'tilewire_resident_bytes{instance="bad", worker="0", kind="cache"}', values: 50x12}
      - {series: 'tilewire_resident_limit_bytes{instance="bad", worker="0"}', values: 100x12}
      - {series: 'tilewire_resident_bytes{instance="good", worker="0", kind="cache"}', values: 85x12}
      - {series: 'tilewire_resident_limit_bytes{instance="good", worker="0"}', values: 100x12}
    alert_rule_test:
      - alertname: TilewireResidentMemoryNearlyFull
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: warning, instance: bad, worker: "0"}
            exp_annotations: {summary: Worker 0 of bad holds 95% of its limit.}

  - interval: 1m
    input_series:
      - {series: 'tilewire_gpu_utilization_ratio{instance="bad", gpu="3"}', values: 0.99x20}
      - {series: 'tilewire_gpu_utilization_ratio{instance="good", gpu="0"}', values: 0.9x20}
    alert_rule_test:
      - alertname: TilewireCardSaturated
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: info, instance: bad, gpu: "3"}
            exp_annotations: {summary: GPU 3 of bad is saturated.}
