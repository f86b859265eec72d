# Two learner nodes. For more, change all three numbers.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - patch: |
      apiVersion: batch/v1
      kind: Job
      metadata: {name: learner}
      spec:
        completions: 2
        parallelism: 2
        template:
          spec:
            containers:
              - name: learner
                env: [{name: PET_NNODES, value: "2"}]
  # Only rank 0 uses the volume, but the pods of a Job all mount the same ones.
  - patch: |
      apiVersion: v1
      kind: PersistentVolumeClaim
      metadata: {name: runs}
      spec:
        accessModes: [ReadWriteMany]
