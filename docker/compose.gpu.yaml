# Gives the learner every GPU, with a rank for each. Needs the NVIDIA Container Toolkit.
services:
  learner: &learner
    build: {target: cuda}
    environment:
      PET_NPROC_PER_NODE: gpu
    shm_size: 2G # NCCL shares memory between the ranks of a machine
    ulimits: {memlock: -1}
    deploy:
      resources:
        limits: {cpus: "${LEARNER_CPUS:-4}", memory: "${LEARNER_MEMORY:-16G}"}
        reservations:
          devices: [{driver: nvidia, count: all, capabilities: [gpu]}]
  learner-2: *learner
