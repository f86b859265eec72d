# promtool test rules rules.test.yaml
rule_files: [rules.yaml]
evaluation_interval: 1m
tests:
  - name: a healthy run and a finished one raise nothing
    interval: 1m
    input_series:
      - {series: 'headrace_run_finished{namespace="a"}', values: 0x20}
      - {series: 'headrace_table_accepted_total{namespace="a"}', values: 4+100x20}
      - {series: 'headrace_table_delivered_total{namespace="a"}', values: 0+90x20}
      - {series: 'headrace_table_dropped_total{namespace="a", reason="lag"}', values: 0+10x20}
      - {series: 'headrace_table_queued{namespace="a"}', values: 3x20}
      - {series: 'headrace_table_out_with_readers{namespace="a"}', values: 1x20}
      - {series: 'headrace_learner_seconds_total{namespace="a"}', values: 0+60x20}
      - {series: 'headrace_learner_updates_total{namespace="a"}', values: 0+5x20}
      - {series: 'headrace_learner_actors_wanted{namespace="a"}', values: 12x20}
      - {series: 'headrace_learner_warning{namespace="a", kind="lag"}', values: 0x20}
      - {series: 'headrace_learner_skipped_steps_total{namespace="a"}', values: 3x20}
      - {series: 'headrace_learner_non_finite_trajectories_total{namespace="a"}', values: 0x20}
      - {series: 'headrace_actor_env_failures_total{namespace="a"}', values: 0x14 1x5}
      - {series: 'process_start_time_seconds{job="headrace", role="actor"}', values: 0+60x20}
      - {series: 'headrace_run_finished{namespace="b"}', values: 1x20}
      - {series: 'headrace_learner_actors_wanted{namespace="b"}', values: 12x20}
    promql_expr_test:
      - {expr: ALERTS, eval_time: 20m, exp_samples: []}
      - expr: headrace:actors_wanted
        eval_time: 20m
        exp_samples:
          - {labels: 'headrace:actors_wanted{namespace="a"}', value: 12}
          - {labels: 'headrace:actors_wanted{namespace="b"}', value: 0}

  - name: each fault raises its alert
    interval: 1m
    input_series:
      - {series: 'headrace_run_finished{namespace="a", instance="0"}', values: 0x20}
      - {series: 'headrace_run_finished{namespace="a", instance="1"}', values: 0x5 stale}
      - {series: 'headrace_table_accepted_total{namespace="a"}', values: 0+100x20}
      - {series: 'headrace_table_delivered_total{namespace="a"}', values: 0+50x20}
      - {series: 'headrace_table_dropped_total{namespace="a", reason="lag"}', values: 0+49x20}
      - {series: 'headrace_table_queued{namespace="a"}', values: 0x20}
      - {series: 'headrace_table_out_with_readers{namespace="a"}', values: 0x20}
      - {series: 'headrace_learner_updates_total{namespace="a"}', values: 5x20}
      - {series: 'headrace_learner_warning{namespace="a", kind="lag"}', values: 1x20}
      - {series: 'headrace_learner_skipped_steps_total{namespace="a"}', values: 0+1x20}
      - {series: 'headrace_learner_non_finite_trajectories_total{namespace="a"}', values: 0x20}
      - {series: 'headrace_actor_env_failures_total{namespace="a"}', values: 0+2x20}
      - {series: 'process_start_time_seconds{job="headrace", role="replay"}', values: 0+60x20}
      - {series: 'headrace_learner_seconds_total{namespace="b"}', values: 0+60x20}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="HeadraceStalled"}', value: 1}
          - {labels: '{alertname="HeadraceNoReplay"}', value: 1}
          - {labels: '{alertname="HeadraceLedgerUnbalanced"}', value: 1}
          - {labels: '{alertname="HeadraceShardLost"}', value: 1}
          - {labels: '{alertname="HeadraceRestarting"}', value: 1}
          - {labels: '{alertname="HeadraceDropping"}', value: 1}
          - {labels: '{alertname="HeadraceNonFinite"}', value: 1}
          - {labels: '{alertname="HeadraceEnvironmentsFailing"}', value: 1}
          - {labels: '{alertname="HeadraceLearnerWarning"}', value: 1}
