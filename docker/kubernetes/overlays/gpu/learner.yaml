apiVersion: batch/v1
kind: Job
metadata:
  name: learner
spec:
  template:
    spec:
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      initContainers:
        - name: check
          image: headrace-cuda
          env:
            - {name: HEADRACE_SET, value: learner.device=cuda}
          resources:
            limits: {nvidia.com/gpu: 4}
      containers:
        - name: learner
          image: headrace-cuda
          env:
            - {name: PET_NPROC_PER_NODE, value: gpu} # a rank for each
            - {name: HEADRACE_SET, value: learner.device=cuda} # `auto` might mean the CPU
          ports: # Prometheus finds the other ranks by these
            - {name: metrics-1, containerPort: 9401}
            - {name: metrics-2, containerPort: 9402}
            - {name: metrics-3, containerPort: 9403}
          resources:
            requests: {cpu: "16", memory: 48Gi}
            limits: {cpu: "16", memory: 48Gi, nvidia.com/gpu: 4}
          volumeMounts:
            - {name: shm, mountPath: /dev/shm}
      volumes: # NCCL needs more shared memory than a pod's 64 MB
        - {name: shm, emptyDir: {medium: Memory, sizeLimit: 4Gi}}
