# `docker compose up` in this folder trains inputs/experiment.yaml. See docs/deployment.md.
name: headrace

x-confined: &confined
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  logging: {driver: local} # rotated, unlike the default

x-build: &build
  context: ..
  dockerfile: docker/Dockerfile
  target: cpu
  args: [BASE, EXTRAS, TORCH, TORCH_INDEX]

x-role: &role
  <<: *confined
  build: *build
  restart: on-failure # every role exits 0 when the run has finished
  stop_grace_period: 60s
  healthcheck:
    test: [CMD, python, /usr/local/bin/ready.py]
    interval: 5s
    timeout: 5s
    start_period: 120s

x-environment: &environment
  # The default tokens are public. make-secrets.sh replaces them.
  HEADRACE_TOKEN: ${HEADRACE_TOKEN:-public-learner-token}
  HEADRACE_METRICS: 0.0.0.0:9400
  HEADRACE_LOG_FORMAT: ${HEADRACE_LOG_FORMAT:-text}

x-experiment: &experiment
  type: bind
  source: ${EXPERIMENT:-./inputs/experiment.yaml}
  target: /config/experiment.yaml
  read_only: true
  bind: {create_host_path: false}

services:
  replay: &replay
    <<: *role
    build: {<<: *build, target: replay}
    command:
      - replay
      - /config/experiment.yaml
      - --listen=0.0.0.0:50051
      - --snapshot-dir=/snapshots
      - --exit-when-finished
    environment:
      <<: *environment
      HEADRACE_ACTOR_TOKEN: ${HEADRACE_ACTOR_TOKEN:-public-actor-token}
    volumes: [*experiment, "snapshots:/snapshots"]
    deploy:
      resources:
        limits: {cpus: "1", memory: "${REPLAY_MEMORY:-768M}"}

  learner: &learner
    <<: *role
    entrypoint: [tini, --, torchrun, --no-python, headrace]
    command: [learner, /config/experiment.yaml, "--out=/runs/${RUN:-run}", --resume-or-start]
    environment:
      <<: *environment
      HEADRACE_REPLAY: replay:50051
      # torchrun reads each of its flags from a PET_ variable.
      PET_MASTER_ADDR: learner
      PET_MASTER_PORT: "29500"
    volumes: [*experiment, "runs:/runs"]
    depends_on:
      replay: {condition: service_healthy}
    deploy:
      resources:
        limits: {cpus: "${LEARNER_CPUS:-2}", memory: "${LEARNER_MEMORY:-4G}"}

  actor:
    <<: *role
    command: [actor, --exit-when-finished]
    environment:
      <<: *environment
      HEADRACE_TOKEN: ${HEADRACE_ACTOR_TOKEN:-public-actor-token}
      HEADRACE_REPLAY: replay:50051
    stop_grace_period: 15s
    depends_on:
      replay: {condition: service_healthy}
    deploy:
      replicas: 2
      resources:
        limits: {cpus: "1", memory: "${ACTOR_MEMORY:-1G}"}

  # compose.two-nodes.yaml turns these two on. They stand here so that any override can name them.
  replay-2:
    <<: *replay
    profiles: [unused]
    volumes: [*experiment, "snapshots-2:/snapshots"]

  learner-2:
    <<: *learner
    profiles: [unused]
    volumes: [*experiment] # only rank 0 uses the run folder

  prometheus:
    <<: *confined
    profiles: [monitoring]
    image: prom/prometheus:v3.5.0
    command: [--config.file=/config/prometheus.yaml, --storage.tsdb.path=/prometheus]
    volumes: ["./monitoring:/config:ro", "prometheus:/prometheus"]
    ports: ["127.0.0.1:9090:9090"]
    mem_limit: 1G

  grafana:
    <<: *confined
    profiles: [monitoring]
    image: grafana/grafana:12.1.0
    environment: # anyone on this machine may look, and nobody may log in
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_BASIC_ENABLED: "false"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /dashboards/headrace.json
    volumes:
      - ./monitoring/grafana/datasource.yaml:/etc/grafana/provisioning/datasources/headrace.yaml:ro
      - ./monitoring/grafana/provider.yaml:/etc/grafana/provisioning/dashboards/headrace.yaml:ro
      - ./monitoring/grafana/dashboard.json:/dashboards/headrace.json:ro
      - grafana:/var/lib/grafana
    ports: ["127.0.0.1:3000:3000"]
    mem_limit: 1G

  tensorboard:
    <<: *confined
    profiles: [monitoring]
    build: {<<: *build, target: tensorboard}
    volumes: ["runs:/runs:ro"]
    ports: ["127.0.0.1:6006:6006"]
    mem_limit: 1G

volumes:
  runs:
  snapshots:
  snapshots-2:
  prometheus:
  grafana:
