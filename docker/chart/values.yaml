# What to train: the settings of an experiment file, or with `--set-file experiment=FILE`, its text.
# It has no default, since Helm would mix one into yours. Its `actor.inference: central` starts the
# inference role. Helm reads settings that stand here as YAML 1.1: quote y, n, yes, no, on and off.
experiment: null
# Or the name of a ConfigMap of your own, with the key experiment.yaml.
experimentConfigMap: ""

image:
  # What comes before headrace-replay, headrace-cpu and the others, as in YOUR_REGISTRY/team/.
  prefix: ""
  tag: dev
  pullPolicy: IfNotPresent
  pullSecrets: []

# Modules that actors and the inference role may import for the run.
allowImport: []

run:
  # A folder under /runs, which is a volume; or a URL such as s3://bucket/run, which needs none.
  out: /runs/run
  volume: # once it exists, only its size can change, and only upwards
    size: 10Gi
    storageClass: ""
    # Unset: ReadWriteOnce for one learner pod, and ReadWriteMany for more.
    accessMode: ""

secrets:
  # False: bring your own `tokens`, `authority` and `replay-tls`, as make-secrets.sh writes them,
  # and for outside simulators, `simulators` and `simulator-tls`.
  create: true
tls:
  enabled: true
networkPolicy:
  enabled: true
  monitoringNamespace: monitoring
probes:
  timeoutSeconds: 5

# How outside simulators reach the Services `actor`, with `env.id: remote`, and `serve`, on port 50060.
# The Secret `simulators` holds what they need: HEADRACE_SIMULATOR_TOKEN, and with TLS, ca.pem.
simulators:
  service:
    type: ClusterIP
    annotations: {}
  # The network policy lets these peers call. For machines outside, add {ipBlock: {cidr: ...}}.
  from:
    - podSelector: {}
  # The certificate has these names beside the Services' own. Changing them makes a new ca.pem.
  hostnames: []

# Each role also takes image, env, envFrom, nodeSelector, affinity, serviceAccountName and tmpSize.
replay:
  shards: 2
  resources: # the memory follows replay.max_bytes: see docs/deployment.md
    requests: {cpu: "1", memory: 768Mi}
    limits: {cpu: "1", memory: 768Mi}
  tolerations: []
  snapshots: # an upgrade does not resize volumes that exist, and prints how to
    size: 2Gi # two snapshots, and one being written
    storageClass: ""

actor:
  replicas: 4
  resources:
    requests: {cpu: "1", memory: 1Gi}
    limits: {cpu: "1", memory: 1Gi}
  tolerations:
    - {key: cloud.google.com/gke-spot, operator: Exists, effect: NoSchedule}
    - {key: kubernetes.azure.com/scalesetpriority, operator: Exists, effect: NoSchedule}
    # An actor has nothing to wait for on a lost node. The default is 300 s.
    - {key: node.kubernetes.io/unreachable, operator: Exists, effect: NoExecute, tolerationSeconds: 20}
    - {key: node.kubernetes.io/not-ready, operator: Exists, effect: NoExecute, tolerationSeconds: 20}
  autoscaler: # needs monitoring/adapter-values.yaml
    enabled: false
    minReplicas: 1
    maxReplicas: 128

learner:
  nodes: 1
  gpus: 0 # of each node, with a rank on each
  backoffLimit: 20 # one fault replaces every node, and each of those counts
  resources:
    requests: {cpu: "2", memory: 4Gi}
    limits: {cpu: "2", memory: 4Gi}
  tolerations: []

inference:
  replicas: 1
  gpus: 0
  resources:
    requests: {cpu: "2", memory: 2Gi}
    limits: {cpu: "2", memory: 2Gi}
  tolerations: []

# `headrace serve`, for the policy in run.out. A volume that is ReadWriteOnce ties it to one node.
serve:
  replicas: 0
  checkpoint: best
  follow: true
  resources:
    requests: {cpu: "1", memory: 1Gi}
    limits: {cpu: "1", memory: 1Gi}
  tolerations: []
