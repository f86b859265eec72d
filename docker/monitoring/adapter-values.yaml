# Values for the prometheus-adapter Helm chart. They hand a rule of rules.yaml to the autoscaler.
rules:
  external:
    - seriesQuery: headrace:actors_wanted
      resources:
        overrides:
          namespace: {resource: namespace}
      name: {as: headrace_actors_wanted}
      metricsQuery: max(<<.Series>>{<<.LabelMatchers>>})
