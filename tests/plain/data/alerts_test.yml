rule_files: [../../../examples/alerts.yml]
tests:
  - interval: 1m
    input_series:
      - { series: 'kvevents_stream_health{source="a",rank="0",state="stale"}', values: 0x9 1x10 }
      - { series: 'kvevents_source_up{source="a"}', values: 1x9 0x10 }
      - { series: 'kvevents_source_up{source="b"}', values: 0x20 }
      - { series: 'kvevents_source_up{source="dns+http://c:1"}', values: 0x20 }
    alert_rule_test:
      - eval_time: 20m
        alertname: KVEventsListFailing
        exp_alerts:
          - exp_labels: { source: "dns+http://c:1", severity: warning }
            exp_annotations:
              summary: "The servers of dns+http://c:1 cannot be listed, or not all followed"
      - { eval_time: 11m, alertname: KVEventsStreamStale }
      - eval_time: 13m
        alertname: KVEventsStreamStale
        exp_alerts:
          - exp_labels: { source: a, rank: "0", state: stale, severity: warning }
            exp_annotations: { summary: KV cache events of a rank 0 are stale }
      - eval_time: 20m
        alertname: KVEventsSourceSilent
        exp_alerts:
          - exp_labels: { source: b, severity: warning }
            exp_annotations: { summary: No KV cache events have come from b }
  # On "a" the share goes from 9% to 50%. On "b" it is 50% throughout.
  - interval: 1m
    input_series:
      - { series: 'kvevents_new_tokens_total{source="a",rank="0",cause="cold"}', values: 0+100x130 }
      - series: 'kvevents_new_tokens_total{source="a",rank="0",cause="evicted"}'
        values: 0+10x90 1000+100x39
      - { series: 'kvevents_new_tokens_total{source="b",rank="0",cause="cold"}', values: 0+100x130 }
      - series: 'kvevents_new_tokens_total{source="b",rank="0",cause="evicted"}'
        values: 0+100x130
    alert_rule_test:
      - { eval_time: 90m, alertname: KVRecomputationRising }
      - eval_time: 120m
        alertname: KVRecomputationRising
        exp_alerts:
          - exp_labels: { source: a, rank: "0", severity: warning }
            exp_annotations: { summary: a rank 0 recomputes 50% of the tokens that it computes }
