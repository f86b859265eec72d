# Gives the learner every GPU, with a rank for each. Needs the NVIDIA Container Toolkit.
# Each image has a name of its own: `up` would take the CPU image that has the service's name.
x-gpus: &gpus
  devices: [{driver: nvidia, count: all, capabilities: [gpu]}]

x-on-gpus: &on-gpus
  build: {target: cuda}
  pull_policy: never
  environment:
    PET_NPROC_PER_NODE: gpu
    HEADRACE_SET: learner.device=cuda # with `auto`, a missing driver would mean the CPU
  shm_size: 2G # NCCL shares memory between the ranks of a machine
  ulimits: {memlock: -1}
  deploy:
    resources:
      limits: {cpus: "${LEARNER_CPUS:-4}", memory: "${LEARNER_MEMORY:-16G}"}
      reservations: *gpus

services:
  check: {<<: *on-gpus, image: headrace-check-cuda}
  learner: {<<: *on-gpus, image: headrace-learner-cuda}
  learner-2: {<<: *on-gpus, image: headrace-learner-2-cuda}
  inference:
    image: headrace-inference-cuda
    build: {target: cuda}
    pull_policy: never
    deploy:
      resources:
        limits: {memory: "${INFERENCE_MEMORY:-8G}"}
        reservations: *gpus
