# A namespace holds one run. Targets carry the labels `namespace` and `role`.
groups:
  - name: headrace
    rules:
      - record: headrace:actors_wanted
        expr: |
          0 * (max by (namespace) (headrace_run_finished) == 1)
          or max by (namespace) (headrace_learner_actors_wanted)

      - alert: HeadraceStalled
        expr: |
          max by (namespace) (headrace_run_finished) == 0
          unless sum by (namespace) (rate(headrace_learner_updates_total[5m])) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The run is not finished, and the learner makes no updates. See `headrace status`.

      - alert: HeadraceNoReplay
        expr: |
          count by (namespace) (headrace_learner_seconds_total)
          unless count by (namespace) (headrace_run_finished)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: A learner is up, and no replay shard is.

      - alert: HeadraceLedgerUnbalanced
        expr: |
          sum by (namespace, instance, table) (headrace_table_accepted_total)
          != sum by (namespace, instance, table) (
            headrace_table_delivered_total + headrace_table_queued + headrace_table_out_with_readers
          ) + (
            sum by (namespace, instance, table) (headrace_table_dropped_total)
            or 0 * sum by (namespace, instance, table) (headrace_table_accepted_total)
          )
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot account for every trajectory. This is a bug."

      - alert: HeadraceShardLost
        expr: |
          count by (namespace) (headrace_run_finished)
          < max_over_time(count by (namespace) (headrace_run_finished)[30m:1m])
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Fewer replay shards answer than in the last half hour.

      - alert: HeadraceRestarting
        expr: changes(process_start_time_seconds{job="headrace", role!="actor"}[30m]) >= 3
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} keeps restarting. Check its log and its memory limit."

      - alert: HeadraceDropping
        expr: |
          sum by (namespace, table) (rate(headrace_table_dropped_total[5m]))
          > 0.25 * sum by (namespace, table) (rate(headrace_table_accepted_total[5m]))
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Table {{ $labels.table }} drops over a quarter of its data. Fewer actors would do.

      - alert: HeadraceNonFinite
        expr: |
          increase(headrace_learner_non_finite_trajectories_total[10m])
          + increase(headrace_learner_skipped_steps_total[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: Data or gradients hold NaN or infinity. The learner's log names the source.

      - alert: HeadraceEnvironmentsFailing
        expr: sum by (namespace) (increase(headrace_actor_env_failures_total[10m])) > 10
        labels: {severity: warning}
        annotations:
          summary: Environments keep raising or hanging. The actors' logs have the error.

      - alert: HeadraceLearnerWarning
        expr: max by (namespace, kind) (headrace_learner_warning) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The learner warns of {{ $labels.kind }}. See `headrace status`.
