# Every host reports the same counts from the broker, hence max and not sum.
groups:
  - name: caddis
    rules:
      - alert: CaddisLagGrowing
        expr: |
          max by (pipeline) (deriv(caddis_backlog_messages[10m]) + deriv(caddis_unacked_messages[10m])) > 0
          and max by (pipeline) (caddis_oldest_message_age_seconds) > 300
          unless max by (pipeline) (caddis_paused) == 1
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.pipeline }} is falling behind; see caddis status --watch"
      - alert: CaddisBlocked
        expr: max by (pipeline, kind) (caddis_blocked) == 1
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.pipeline }} is blocked ({{ $labels.kind }}); see caddis status"
      - alert: CaddisNewDeadLetters
        # The second half sees what a new host dead-letters before its first scrape.
        expr: |
          sum by (pipeline) (increase(caddis_messages_total{outcome="dead_lettered"}[10m])) > 0
          or max by (pipeline) (caddis_dead_letters) > max by (pipeline) (caddis_dead_letters offset 10m)
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.pipeline }} has new dead letters; see caddis dlq summary"
      - alert: CaddisMessagesDeleted
        expr: max by (pipeline) (increase(caddis_deleted_messages_total{stage!="unseen"}[10m])) > 0
        labels: { severity: critical }
        annotations:
          summary: "the stream of {{ $labels.pipeline }} deletes messages before they are handled; see caddis status"
      - alert: CaddisMessagesMaybeDeleted
        expr: max by (pipeline) (increase(caddis_deleted_messages_total{stage="unseen"}[10m])) > 0
        labels: { severity: warning }
        annotations:
          summary: "the stream of {{ $labels.pipeline }} deletes unread messages, which may be another consumer's; see caddis status"
      - alert: CaddisStoreNearlyFull
        expr: max by (pipeline, store) (caddis_store_fill_ratio) > 0.8
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.pipeline }} will block when its store is full; raise {{ $labels.store }}.max_bytes"
      - alert: CaddisCronLate
        expr: time() - max by (cron) (caddis_cron_next_tick_timestamp_seconds) > 60
        labels: { severity: critical }
        annotations:
          summary: "cron {{ $labels.cron }} has not stored its tick; see caddis status"
      - alert: CaddisWebhookBlocked
        expr: max by (webhook) (caddis_webhook_blocked) == 1
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "requests to {{ $labels.webhook }} get 503; see caddis status"
      - alert: CaddisAbsent
        expr: absent(caddis_broker_connected)
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: no Caddis host answers a scrape
