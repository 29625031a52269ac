# A plain Prometheus rule file. The chart narrows each namespace matcher to its own release.
groups:
  - name: batchyard
    rules:
      - alert: BatchyardRequestsFail
        expr: |
          sum by (namespace, model) (rate(batchyard_requests_total{namespace=~".*", status=~"5.."}[5m]))
            / sum by (namespace, model) (rate(batchyard_requests_total{namespace=~".*"}[5m])) > 0.05
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the requests for {{ $labels.model }} fail"
          description: The label `outcome` of batchyard_requests_total says how, and the gateway's log has each request's id.

      - alert: BatchyardOverloaded
        expr: |
          sum by (namespace, model) (rate(batchyard_requests_total{namespace=~".*", status="429"}[5m]))
            / sum by (namespace, model) (rate(batchyard_requests_total{namespace=~".*"}[5m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the requests for {{ $labels.model }} find no room"
          description: Raise maxReplicas of the stage that `batchyard status` calls slowest.

      - alert: BatchyardStageStandsStill
        expr: |
          max by (namespace, pool, stage, model) (batchyard_queue_depth{namespace=~".*"}) > 0
            unless sum by (namespace, pool, stage, model) (rate(batchyard_busy_seconds_total{namespace=~".*"}[2m])) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Items of {{ $labels.model }} wait for {{ $labels.stage }}, which works on none"
          description: "`kubectl describe inferencemodel` says why. If several stages stand still, start with the last."

      - alert: BatchyardModelCannotLoad
        expr: max by (namespace, pool, model) (batchyard_model_failed{namespace=~".*"}) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model }} cannot be loaded"
          description: "`batchyard status` and `kubectl describe inferencemodel` give the cause."

      - alert: BatchyardUpdateRejected
        expr: max by (namespace, pool, model) (batchyard_rollout_state{namespace=~".*", state="rejected"}) > 0
        labels: {severity: warning}
        annotations:
          summary: "The update of {{ $labels.model }} was rejected, and does not serve"
          description: "`batchyard status` and `kubectl describe inferencemodel` give the cause. Fix or revert the edit."

      - alert: BatchyardBreakerOpen
        expr: max by (namespace, pool, model, key) (batchyard_breaker_open{namespace=~".*"}) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model }} keeps crashing or hanging, and refuses {{ with $labels.key }}the key {{ . }}{{ else }}every caller{{ end }}"
          description: "`batchyard status` and `kubectl describe inferencemodel` give the cause, and the pool's log has more."

      - alert: BatchyardProcessesDie
        expr: sum by (namespace, pool, stage) (increase(batchyard_process_restarts_total{namespace=~".*"}[15m])) > 3
        labels: {severity: warning}
        annotations:
          summary: "The {{ $labels.stage }} processes of the pool {{ $labels.pool }} keep dying"
          description: The pool's Events and its pods' logs give the cause, which is often memory.

      - alert: BatchyardRedisAway
        expr: min by (namespace) (batchyard_redis_up{namespace=~".*"}) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: A gateway cannot read Redis
          description: It holds requests until their deadlines, and then answers 503.

      - alert: BatchyardOperatorFails
        expr: sum by (namespace) (rate(batchyard_reconcile_errors_total{namespace=~".*"}[5m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The operator keeps failing
          description: Its log names the step. Serving goes on, but pools may not scale or wake.

      - alert: BatchyardOperatorDown
        expr: |
          absent(batchyard_operator_leader{namespace=~".*"})
            or max by (namespace) (batchyard_operator_leader{namespace=~".*"}) == 0
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: No operator is leading
          description: Serving goes on, but no pool scales or wakes, no edit applies, and Redis cannot fail over.

      - alert: BatchyardGatewaysDown
        expr: absent(batchyard_redis_up{namespace=~".*"})
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No gateway answers Prometheus
          description: No request is served, or else the gateways are not scraped. Look at the pods of batchyard-gateway.
