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
  args: [BASE, EXTRAS, ACTOR_EXTRAS, TORCH, TORCH_INDEX]

x-role: &role
  <<: *confined
  build: *build
  restart: on-failure:20 # every role exits 0 when the run has finished
  stop_grace_period: 60s
  healthcheck:
    test: [CMD, python, -IS, /usr/local/bin/ready.py]
    interval: 5s
    timeout: 5s
    start_period: 120s

x-environment: &environment
  # A token that is not set is read from the file, which the service `tokens` fills.
  HEADRACE_TOKEN: ${HEADRACE_TOKEN:-}
  HEADRACE_TOKEN_FILE: /tokens/learner/token
  HEADRACE_METRICS: 0.0.0.0:9400
  HEADRACE_LOG_FORMAT: ${HEADRACE_LOG_FORMAT:-text}

x-experiment: &experiment
  type: bind
  source: ${EXPERIMENT:-./inputs/experiment.yaml}
  target: /config/experiment.yaml
  read_only: true
  bind: {create_host_path: false}

x-learner-environment: &learner-environment
  <<: *environment
  HEADRACE_REPLAY: replay:50051
  HEADRACE_OUT: ${OUT:-/runs/${RUN:-run}}
  # For an OUT on S3. One with no value here is passed on only if it is set.
  AWS_ENDPOINT_URL:
  AWS_DEFAULT_REGION:
  AWS_ACCESS_KEY_ID:
  AWS_SECRET_ACCESS_KEY:
  AWS_SESSION_TOKEN:

x-acting-environment: &acting-environment
  <<: *environment
  HEADRACE_TOKEN: ${HEADRACE_ACTOR_TOKEN:-}
  HEADRACE_TOKEN_FILE: /tokens/actor/token
  HEADRACE_REPLAY: replay:50051
  HEADRACE_ALLOW_IMPORT: ${HEADRACE_ALLOW_IMPORT:-}

services:
  tokens:
    <<: *confined
    build: {<<: *build, target: replay}
    entrypoint: [python, -IS, /usr/local/bin/make-tokens.py, /tokens/learner, /tokens/actor]
    volumes: ["learner-token:/tokens/learner", "actor-token:/tokens/actor"]
    network_mode: none

  # A restart policy cannot tell a mistake from a fault, so mistakes must show before any role starts.
  check:
    <<: *confined
    build: *build
    command: [learner, /config/experiment.yaml, --resume-or-start, --check]
    environment: {<<: *learner-environment, HEADRACE_TOKEN_FILE: ""}
    volumes: [*experiment, "runs:/runs:ro"]
    deploy:
      resources:
        limits: {memory: "${LEARNER_MEMORY:-4G}"}

  replay: &replay
    <<: *role
    build: {<<: *build, target: replay}
    stop_grace_period: 180s # for the last snapshot
    command:
      - replay
      - /config/experiment.yaml
      - --listen=0.0.0.0:50051
      - --snapshot-dir=/snapshots
      - --exit-when-finished
    environment:
      <<: *environment
      HEADRACE_ACTOR_TOKEN: ${HEADRACE_ACTOR_TOKEN:-}
      HEADRACE_ACTOR_TOKEN_FILE: /tokens/actor/token
    volumes:
      - *experiment
      - snapshots:/snapshots
      - &learner-token learner-token:/tokens/learner:ro
      - &actor-token actor-token:/tokens/actor:ro
    depends_on:
      tokens: {condition: service_completed_successfully}
      check: {condition: service_completed_successfully}
    deploy:
      resources:
        limits: {cpus: "1", memory: "${REPLAY_MEMORY:-768M}"}

  learner: &learner
    <<: *role
    entrypoint: [tini, --, torchrun, --no-python, headrace]
    command: [learner, /config/experiment.yaml, --resume-or-start]
    environment:
      <<: *learner-environment
      # torchrun reads each of its flags from a PET_ variable.
      PET_MASTER_ADDR: learner
      PET_MASTER_PORT: "29500"
      TORCH_ELASTIC_SHUTDOWN_TIMEOUT: "180" # for the ranks to save, after SIGTERM
    stop_grace_period: 190s # longer than torchrun gives its ranks
    volumes: [*experiment, *learner-token, "runs:/runs"]
    depends_on:
      replay: {condition: service_healthy}
    deploy:
      resources:
        limits: {cpus: "${LEARNER_CPUS:-2}", memory: "${LEARNER_MEMORY:-4G}"}

  actor:
    <<: *role
    command: [actor, --exit-when-finished]
    environment: *acting-environment
    volumes: [*actor-token]
    stop_grace_period: 15s
    depends_on:
      replay: {condition: service_healthy}
    deploy:
      replicas: 2
      resources:
        limits: {cpus: "1", memory: "${ACTOR_MEMORY:-1G}"}

  # An override turns each of these three on. They stand here so that any other can name them.
  inference:
    <<: *role
    profiles: [unused]
    command: [inference, --listen=0.0.0.0:50052, --exit-when-finished]
    environment: *acting-environment
    volumes: [*actor-token]
    depends_on:
      replay: {condition: service_healthy}
    deploy:
      resources:
        limits: {cpus: "${INFERENCE_CPUS:-2}", memory: "${INFERENCE_MEMORY:-2G}"}

  replay-2:
    <<: *replay
    profiles: [unused]
    volumes: [*experiment, *learner-token, *actor-token, "snapshots-2:/snapshots"]

  learner-2:
    <<: *learner
    profiles: [unused]
    volumes: [*experiment, *learner-token] # only rank 0 uses the run folder

  # `docker compose up serve` offers the run's best policy to outside simulators.
  serve:
    <<: *role
    profiles: [serve]
    restart: unless-stopped
    command: [serve, "${OUT:-/runs/${RUN:-run}}", --listen=0.0.0.0:50060, --checkpoint=best, --follow]
    environment:
      <<: *learner-environment
      HEADRACE_TOKEN: ""
      HEADRACE_TOKEN_FILE: ""
      HEADRACE_SIMULATOR_TOKEN: ${HEADRACE_SIMULATOR_TOKEN:-}
    volumes: ["runs:/runs:ro"]
    ports: ["${SIMULATOR_BIND:-127.0.0.1}:${SERVE_PORT:-50061}:50060"]
    stop_grace_period: 15s
    deploy:
      resources:
        limits: {cpus: "1", memory: "${ACTOR_MEMORY:-1G}"}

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
  learner-token:
  actor-token:
  runs:
  snapshots:
  snapshots-2:
  prometheus:
  grafana:
