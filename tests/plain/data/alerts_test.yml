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
  # At 90m a prompt change takes the hit rate from 80% to 5%. Hand-overs do not hide that.
  - interval: 1m
    input_series:
      - series: kvevents_prompt_tokens_total{job="chat",source="a"}
        values: 0+60000x150
      - series: kvevents_prompt_hit_tokens_total{job="chat",source="a"}
        values: 0+48000x90 4323000+3000x59
      - series: kvevents_decode_prompt_tokens_total{job="chat",source="a"}
        values: 0x150
      - series: kvevents_decode_prompt_hit_tokens_total{job="chat",source="a"}
        values: 0x150
      - series: kvevents_prompt_tokens_total{job="chat",source="decode"}
        values: 0+60000x150
      - series: kvevents_prompt_hit_tokens_total{job="chat",source="decode"}
        values: 0+60000x150
      - series: kvevents_decode_prompt_tokens_total{job="chat",source="decode"}
        values: 0+60000x150
      - series: kvevents_decode_prompt_hit_tokens_total{job="chat",source="decode"}
        values: 0+60000x150
    alert_rule_test:
      - { eval_time: 90m, alertname: KVHitRateFalling }
      - { eval_time: 100m, alertname: KVHitRateFalling }
      - eval_time: 112m
        alertname: KVHitRateFalling
        exp_alerts:
          - exp_labels: { job: chat, severity: warning }
            exp_annotations:
              summary: >-
                The hit rate of chat has fallen to 5%. Run `vllm-kvevents check` on its servers
      - eval_time: 150m
        alertname: KVHitRateFalling
        exp_alerts:
          - exp_labels: { job: chat, severity: warning }
            exp_annotations:
              summary: >-
                The hit rate of chat has fallen to 5%. Run `vllm-kvevents check` on its servers
  # The same change, while the servers and the exporter are replaced.
  - interval: 1m
    input_series:
      - series: kvevents_prompt_tokens_total{job="chat",source="a",instance="old"}
        values: 0+60000x90 stale
      - series: kvevents_prompt_hit_tokens_total{job="chat",source="a",instance="old"}
        values: 0+48000x90 stale
      - series: kvevents_decode_prompt_tokens_total{job="chat",source="a",instance="old"}
        values: 0x90 stale
      - series: kvevents_decode_prompt_hit_tokens_total{job="chat",source="a",instance="old"}
        values: 0x90 stale
      - series: kvevents_prompt_tokens_total{job="chat",source="b",instance="new"}
        values: _x93 0+60000x57
      - series: kvevents_prompt_hit_tokens_total{job="chat",source="b",instance="new"}
        values: _x93 0+3000x57
      - series: kvevents_decode_prompt_tokens_total{job="chat",source="b",instance="new"}
        values: _x93 0x57
      - series: kvevents_decode_prompt_hit_tokens_total{job="chat",source="b",instance="new"}
        values: _x93 0x57
    alert_rule_test:
      - eval_time: 125m
        alertname: KVHitRateFalling
        exp_alerts:
          - exp_labels: { job: chat, severity: warning }
            exp_annotations:
              summary: >-
                The hit rate of chat has fallen to 5%. Run `vllm-kvevents check` on its servers
  # None of these is a fall. Each job but the first has its event at 90m.
  - interval: 1m
    input_series:
      - series: kvevents_prompt_tokens_total{job="steadily-low",source="a"}
        values: 0+60000x150
      - series: kvevents_prompt_hit_tokens_total{job="steadily-low",source="a"}
        values: 0+3000x150
      - series: kvevents_decode_prompt_tokens_total{job="steadily-low",source="a"}
        values: 0x150
      - series: kvevents_decode_prompt_hit_tokens_total{job="steadily-low",source="a"}
        values: 0x150
      - series: kvevents_prompt_tokens_total{job="goes-idle",source="a"}
        values: 0+60000x90 5400000x59
      - series: kvevents_prompt_hit_tokens_total{job="goes-idle",source="a"}
        values: 0+48000x90 4320000x59
      - series: kvevents_decode_prompt_tokens_total{job="goes-idle",source="a"}
        values: 0x150
      - series: kvevents_decode_prompt_hit_tokens_total{job="goes-idle",source="a"}
        values: 0x150
      - series: kvevents_prompt_tokens_total{job="only-probes-are-left",source="a"}
        values: 0+60000x90 5400100+100x59
      - series: kvevents_prompt_hit_tokens_total{job="only-probes-are-left",source="a"}
        values: 0+48000x90 4320000x59
      - series: kvevents_decode_prompt_tokens_total{job="only-probes-are-left",source="a"}
        values: 0x150
      - series: kvevents_decode_prompt_hit_tokens_total{job="only-probes-are-left",source="a"}
        values: 0x150
      - series: kvevents_prompt_tokens_total{job="exporter-restarts",source="a"}
        values: 0+60000x90 _x3 0+60000x56
      - series: kvevents_prompt_hit_tokens_total{job="exporter-restarts",source="a"}
        values: 0+48000x90 _x3 0+48000x56
      - series: kvevents_decode_prompt_tokens_total{job="exporter-restarts",source="a"}
        values: 0x90 _x3 0x56
      - series: kvevents_decode_prompt_hit_tokens_total{job="exporter-restarts",source="a"}
        values: 0x90 _x3 0x56
      - series: kvevents_prompt_tokens_total{job="cache-is-cold-for-3m",source="a"}
        values: 0+60000x150
      - series: kvevents_prompt_hit_tokens_total{job="cache-is-cold-for-3m",source="a"}
        values: 0+48000x90 4320000x2 4368000+48000x56
      - series: kvevents_decode_prompt_tokens_total{job="cache-is-cold-for-3m",source="a"}
        values: 0x150
      - series: kvevents_decode_prompt_hit_tokens_total{job="cache-is-cold-for-3m",source="a"}
        values: 0x150
      - series: kvevents_prompt_tokens_total{job="hand-overs-end",source="a"}
        values: 0+60000x150
      - series: kvevents_prompt_hit_tokens_total{job="hand-overs-end",source="a"}
        values: 0+6000x150
      - series: kvevents_decode_prompt_tokens_total{job="hand-overs-end",source="a"}
        values: 0x150
      - series: kvevents_decode_prompt_hit_tokens_total{job="hand-overs-end",source="a"}
        values: 0x150
      - series: kvevents_prompt_tokens_total{job="hand-overs-end",source="decode"}
        values: 0+60000x90 5400000x59
      - series: kvevents_prompt_hit_tokens_total{job="hand-overs-end",source="decode"}
        values: 0+60000x90 5400000x59
      - series: kvevents_decode_prompt_tokens_total{job="hand-overs-end",source="decode"}
        values: 0+60000x90 5400000x59
      - series: kvevents_decode_prompt_hit_tokens_total{job="hand-overs-end",source="decode"}
        values: 0+60000x90 5400000x59
      - series: kvevents_prompt_tokens_total{job="joined-by-unknown-hits",source="a"}
        values: 0+60000x150
      - series: kvevents_prompt_hit_tokens_total{job="joined-by-unknown-hits",source="a"}
        values: 0+48000x150
      - series: kvevents_decode_prompt_tokens_total{job="joined-by-unknown-hits",source="a"}
        values: 0x150
      - series: kvevents_decode_prompt_hit_tokens_total{job="joined-by-unknown-hits",source="a"}
        values: 0x150
      - series: kvevents_prompt_tokens_total{job="joined-by-unknown-hits",source="b"}
        values: _x90 0+60000x60
      - series: kvevents_decode_prompt_tokens_total{job="joined-by-unknown-hits",source="b"}
        values: _x90 0x60
    alert_rule_test:
      - { eval_time: 100m, alertname: KVHitRateFalling }
      - { eval_time: 110m, alertname: KVHitRateFalling }
      - { eval_time: 115m, alertname: KVHitRateFalling }
      - { eval_time: 120m, alertname: KVHitRateFalling }
      - { eval_time: 150m, alertname: KVHitRateFalling }
