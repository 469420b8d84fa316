groups:
  - name: sublet
    rules:
      - alert: SubletDown
        expr: absent(sublet_workers)
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: No gateway answers Prometheus.
      - alert: SubletDatabaseDown
        expr: max(sublet_database_up) == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: The database does not answer, so new calls get 503.
      - alert: SubletCallsFailing
        expr: >-
          sum(rate(sublet_calls_total{outcome="failed"}[5m]))
          / sum(rate(sublet_calls_total[5m])) > 0.02
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "{{ $value | humanizePercentage }} of calls fail. The gateways' logs have the causes."
      - alert: SubletNoWorker
        expr: sum by (pool) (sublet_held_choices) > 0
        for: 4m
        labels: { severity: critical }
        annotations:
          summary: Calls wait for a worker of the pool "{{ $labels.pool }}", and none has started.
      - alert: SubletSlosMissed
        expr: >-
          sum by (tier) (rate(sublet_slos_total{outcome="missed",tier!="flex"}[10m]))
          / sum by (tier) (rate(sublet_slos_total[10m])) > 0.1
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $value | humanizePercentage }} of {{ $labels.tier }} calls miss their SLO. Add workers."
      - alert: SubletWorkerUnreachable
        expr: sublet_worker_up == 0
        for: 3m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.worker }} is registered but does not answer. Check its token and certificate."
      - alert: SubletWorkersLost
        expr: sum(rate(sublet_failovers_total[5m])) > 0
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: Workers keep going away in mid-answer.
      - alert: SubletChargesWaiting
        expr: sublet_journal_files{state="waiting"} > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} has charges that are not in the database. Keep its disk."
      - alert: SubletChargesRefused
        expr: sublet_journal_files{state="refused"} > 0
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} has charges that the ledger refused, in journal/*.refused."
      - alert: SubletLowCredit
        expr: min by (tenant) (sublet_low_credit_usd)
        for: 15m
        labels: { severity: info }
        annotations:
          summary: "{{ $labels.tenant }} may spend only {{ $value }} USD more, and then its calls are refused."
      - alert: SubletJobsStuck
        expr: max(sublet_builds{status="queued"}) > 0 and max(sublet_builds{status="building"}) == 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: Builds are queued and none is running. Check the job workers and Redis.
