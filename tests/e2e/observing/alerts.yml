rule_files: [../../../deploy/alerts.yml]
tests:
  - name: only lag that is old, grows and is not paused fires
    interval: 1m
    input_series:
      - { series: 'caddis_backlog_messages{pipeline="growing"}', values: 0+100x30 }
      - { series: 'caddis_unacked_messages{pipeline="growing"}', values: 5x30 }
      - { series: 'caddis_oldest_message_age_seconds{pipeline="growing"}', values: 0+60x30 }
      - { series: 'caddis_backlog_messages{pipeline="draining"}', values: 9000-100x30 }
      - { series: 'caddis_unacked_messages{pipeline="draining"}', values: 5x30 }
      - { series: 'caddis_oldest_message_age_seconds{pipeline="draining"}', values: 900x30 }
      - { series: 'caddis_backlog_messages{pipeline="paused"}', values: 0+100x30 }
      - { series: 'caddis_unacked_messages{pipeline="paused"}', values: 0x30 }
      - { series: 'caddis_oldest_message_age_seconds{pipeline="paused"}', values: 0+60x30 }
      - { series: 'caddis_paused{pipeline="paused"}', values: 1x30 }
    alert_rule_test:
      - { eval_time: 10m, alertname: CaddisLagGrowing, exp_alerts: [] }
      - eval_time: 20m
        alertname: CaddisLagGrowing
        exp_alerts:
          - exp_labels: { pipeline: growing, severity: warning }
            exp_annotations: { summary: growing is falling behind; see caddis status --watch }
  - name: a store fires once it stays over eight tenths
    interval: 1m
    input_series:
      - { series: 'caddis_store_fill_ratio{pipeline="p",store="timers"}', values: 0.9x10 }
      - { series: 'caddis_store_fill_ratio{pipeline="p",store="state"}', values: 0.7x10 }
    alert_rule_test:
      - { eval_time: 2m, alertname: CaddisStoreNearlyFull, exp_alerts: [] }
      - eval_time: 8m
        alertname: CaddisStoreNearlyFull
        exp_alerts:
          - exp_labels: { pipeline: p, store: timers, severity: warning }
            exp_annotations: { summary: p will block when its store is full; raise timers.max_bytes }
  - name: a cron fires once its tick is a minute overdue
    interval: 1m
    input_series:
      - { series: 'caddis_cron_next_tick_timestamp_seconds{cron="stuck"}', values: 120x10 }
      - { series: 'caddis_cron_next_tick_timestamp_seconds{cron="sound"}', values: 60+60x10 }
    alert_rule_test:
      - { eval_time: 2m, alertname: CaddisCronLate, exp_alerts: [] }
      - eval_time: 5m
        alertname: CaddisCronLate
        exp_alerts:
          - exp_labels: { cron: stuck, severity: critical }
            exp_annotations: { summary: cron stuck has not stored its tick; see caddis status }
  - name: a blocker fires once it has lasted
    interval: 1m
    input_series:
      - { series: 'caddis_blocked{pipeline="p",kind="full"}', values: 0 1 0 1 1 1 1 0 }
    alert_rule_test:
      - { eval_time: 1m, alertname: CaddisBlocked, exp_alerts: [] }
      - eval_time: 6m
        alertname: CaddisBlocked
        exp_alerts:
          - exp_labels: { pipeline: p, kind: full, severity: critical }
            exp_annotations: { summary: p is blocked (full); see caddis status }
      - { eval_time: 7m, alertname: CaddisBlocked, exp_alerts: [] }
  - name: new dead letters fire, and old ones and retries do not
    interval: 1m
    input_series:
      - { series: 'caddis_messages_total{pipeline="p",outcome="dead_lettered",cause="reject"}', values: 0x4 1x20 }
      - { series: 'caddis_messages_total{pipeline="q",outcome="retried",cause="retry"}', values: 0+9x25 }
    alert_rule_test:
      - eval_time: 6m
        alertname: CaddisNewDeadLetters
        exp_alerts:
          - exp_labels: { pipeline: p, severity: warning }
            exp_annotations: { summary: p has new dead letters; see caddis dlq summary }
      - { eval_time: 20m, alertname: CaddisNewDeadLetters, exp_alerts: [] }
  - name: deleted messages fire
    interval: 1m
    input_series:
      - { series: 'caddis_deleted_messages_total{pipeline="p",stage="backlog"}', values: 0x4 570x20 }
      - { series: 'caddis_deleted_messages_total{pipeline="q",stage="unseen"}', values: 0x4 50x20 }
    alert_rule_test:
      - eval_time: 6m
        alertname: CaddisMessagesMaybeDeleted
        exp_alerts:
          - exp_labels: { pipeline: q, severity: warning }
            exp_annotations: { summary: "the stream of q deletes unread messages, which may be another consumer's; see caddis status" }
      - eval_time: 6m
        alertname: CaddisMessagesDeleted
        exp_alerts:
          - exp_labels: { pipeline: p, severity: critical }
            exp_annotations: { summary: the stream of p deletes messages before they are handled; see caddis status }
      - { eval_time: 20m, alertname: CaddisMessagesDeleted, exp_alerts: [] }
  - name: a webhook that stays blocked fires
    interval: 1m
    input_series:
      - { series: 'caddis_webhook_blocked{webhook="w"}', values: 0 1 1 1 1 }
    alert_rule_test:
      - { eval_time: 2m, alertname: CaddisWebhookBlocked, exp_alerts: [] }
      - eval_time: 4m
        alertname: CaddisWebhookBlocked
        exp_alerts:
          - exp_labels: { webhook: w, severity: critical }
            exp_annotations: { summary: requests to w get 503; see caddis status }
  - name: a burst before a new host's first scrape fires, and so does the loss of every host
    interval: 1m
    input_series:
      - { series: 'caddis_dead_letters{pipeline="p",instance="old"}', values: 2x11 stale }
      - { series: 'caddis_dead_letters{pipeline="p",instance="new"}', values: _x12 3000x8 }
      - { series: caddis_broker_connected, values: 1x20 stale }
    alert_rule_test:
      - eval_time: 14m
        alertname: CaddisNewDeadLetters
        exp_alerts:
          - exp_labels: { pipeline: p, severity: warning }
            exp_annotations: { summary: p has new dead letters; see caddis dlq summary }
      - { eval_time: 20m, alertname: CaddisAbsent, exp_alerts: [] }
      - eval_time: 28m
        alertname: CaddisAbsent
        exp_alerts:
          - exp_labels: { severity: critical }
            exp_annotations: { summary: no Caddis host answers a scrape }
