# For compose, whose DNS gives an address for each running container of a service.
global:
  scrape_interval: 5s
  evaluation_interval: 15s
rule_files: [rules.yaml]
scrape_configs:
  - job_name: headrace
    dns_sd_configs:
      - {type: A, refresh_interval: 5s, port: 9400, names: [replay, replay-2, learner, learner-2, actor, inference, serve]}
      # Further ranks, one for each GPU. Those that do not exist show as down, and raise no alert.
      - {type: A, port: 9401, names: [learner]}
      - {type: A, port: 9402, names: [learner]}
      - {type: A, port: 9403, names: [learner]}
      - {type: A, port: 9404, names: [learner]}
      - {type: A, port: 9405, names: [learner]}
      - {type: A, port: 9406, names: [learner]}
      - {type: A, port: 9407, names: [learner]}
    relabel_configs:
      - {source_labels: [__meta_dns_name], regex: "([a-z]+).*", target_label: role}
      - {target_label: namespace, replacement: compose}
