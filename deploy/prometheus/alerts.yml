groups:
  - name: tilewire
    rules:
      - alert: TilewireDown
        expr: up{job="tilewire"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not answer scrapes."

      - alert: TilewireWorkerDown
        expr: tilewire_worker_up == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "Worker {{ $labels.worker }} of {{ $labels.instance }} is not starting. The log has the cause."

      - alert: TilewireProcessFailed
        expr: increase(tilewire_restarts_total[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} replaced a failed {{ $labels.process }} process. A worker's state is lost with it."

      - alert: TilewireFailingRequests
        expr: >-
          sum without (op, status) (rate(tilewire_requests_total{status=~"500|503|504"}[5m]))
          / sum without (op, status) (rate(tilewire_requests_total[5m])) > 0.01
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} fails {{ $value | humanizePercentage }} of requests."

      - alert: TilewireOverloaded
        expr: sum without (op, status) (rate(tilewire_requests_total{status="429"}[2m])) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} keeps rejecting requests because its queue is full."

      - alert: TilewireSlowQueue
        expr: >-
          histogram_quantile(0.99, sum without (op, stage) (rate(tilewire_stage_duration_seconds_bucket{stage="queue"}[5m]))) > 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Over 1% of requests to {{ $labels.instance }} wait more than a second for a worker."

      - alert: TilewireOutOfMemory
        expr: sum without (op, status) (rate(tilewire_requests_total{status="507"}[5m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} rejects requests for lack of device memory."

      - alert: TilewireResidentMemoryNearlyFull
        expr: sum without (kind) (tilewire_resident_bytes) / tilewire_resident_limit_bytes > 0.9
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Worker {{ $labels.worker }} of {{ $labels.instance }} holds {{ $value | humanizePercentage }} of its limit."

      - alert: TilewireCardSaturated
        expr: avg_over_time(tilewire_gpu_utilization_ratio[5m]) > 0.95
        for: 15m
        labels: {severity: info}
        annotations:
          summary: "GPU {{ $labels.gpu }} of {{ $labels.instance }} is saturated."
