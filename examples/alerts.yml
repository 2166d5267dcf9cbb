# Prometheus alert rules for `vllm-kvevents export`. Tune the thresholds to your traffic.
groups:
  - name: kvevents
    rules:
      - alert: KVEventsStreamStale
        expr: kvevents_stream_health{state="stale"} == 1
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: "KV cache events of {{ $labels.source }} rank {{ $labels.rank }} are stale"

      # A source that has never answered has no stream to be stale.
      - alert: KVEventsSourceSilent
        expr: >
          kvevents_source_up{source!~"(dns.http|file):.*"} == 0
          unless on (job, instance, source) kvevents_stream_health
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "No KV cache events have come from {{ $labels.source }}"

      # The last list is kept meanwhile, so new servers are missed.
      - alert: KVEventsListFailing
        expr: kvevents_source_up{source=~"(dns.http|file):.*"} == 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "The servers of {{ $labels.source }} cannot be listed, or not all followed"

      - record: kvevents:recomputed_tokens:ratio_rate10m
        expr: >
          sum without (cause) (rate(kvevents_new_tokens_total{cause!="cold"}[10m]))
          / sum without (cause) (rate(kvevents_new_tokens_total[10m]))

      # Over a fifth of the computed tokens, and half as much again as an hour ago.
      - alert: KVRecomputationRising
        expr: >
          kvevents:recomputed_tokens:ratio_rate10m > 0.2
          and kvevents:recomputed_tokens:ratio_rate10m
          > 1.5 * (kvevents:recomputed_tokens:ratio_rate10m offset 1h)
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: >-
            {{ $labels.source }} rank {{ $labels.rank }} recomputes
            {{ $value | humanizePercentage }} of the tokens that it computes

      # The two sides of the hit rate, as `report` counts it: without the decode half of a call.
      # They are by job, so that they outlive a pod and its exporter.
      - record: kvevents:prompt_hit_tokens:rate10m
        expr: >
          sum by (job) (
            rate(kvevents_prompt_hit_tokens_total[10m])
            - rate(kvevents_decode_prompt_hit_tokens_total[10m])
          )
      - record: kvevents:prompt_tokens:rate10m
        expr: >
          sum by (job) (
            rate(kvevents_prompt_tokens_total[10m]) - rate(kvevents_decode_prompt_tokens_total[10m])
            and rate(kvevents_prompt_hit_tokens_total[10m])
          )

      # Each token weighs the same, so quiet hours do not move it.
      - record: kvevents:hit_rate:ratio_rate1d
        expr: >
          sum_over_time(kvevents:prompt_hit_tokens:rate10m[1d])
          / sum_over_time(kvevents:prompt_tokens:rate10m[1d])

      # Over 15 points below that of the day before the fall, with over 100 prompt tokens a second.
      - alert: KVHitRateFalling
        expr: >
          kvevents:prompt_hit_tokens:rate10m / (kvevents:prompt_tokens:rate10m > 100)
          < (kvevents:hit_rate:ratio_rate1d offset 30m) - 0.15
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: >-
            The hit rate of {{ $labels.job }} has fallen to {{ $value | humanizePercentage }}.
            Run `vllm-kvevents check` on its servers

      # An app is a model and a tag. Its repeated tokens were computed although an earlier prompt
      # or reply had their text.
      - record: kvevents:app_repeated_tokens:rate10m
        expr: sum by (job, model, tag) (rate(kvevents_app_repeated_tokens_total[10m]))
      - record: kvevents:app_prompt_tokens:rate10m
        expr: >
          sum by (job, model, tag) (
            rate(kvevents_app_prompt_tokens_total[10m]) and kvevents_app_repeated_tokens_total
          )
      - record: kvevents:app_repeated_share:ratio_rate1d
        expr: >
          sum_over_time(kvevents:app_repeated_tokens:rate10m[1d])
          / sum_over_time(kvevents:app_prompt_tokens:rate10m[1d])

      # Over 10 points above the app's share of the day before the jump, with over 100 prompt tokens
      # a second. The share of a new app still rises by itself, so the app has to be an hour old.
      - alert: KVAppRepeatsText
        expr: >
          kvevents:app_repeated_tokens:rate10m / (kvevents:app_prompt_tokens:rate10m > 100)
          > (kvevents:app_repeated_share:ratio_rate1d offset 30m) + 0.1
          and (kvevents:app_prompt_tokens:rate10m offset 1h)
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: >-
            {{ or $labels.tag "Untagged traffic" }} on {{ $labels.model }} computes text again that
            earlier requests had. Run `vllm-kvevents check` on the servers of {{ $labels.job }}
