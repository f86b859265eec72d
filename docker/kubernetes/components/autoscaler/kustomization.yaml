# Actors follow the number that the learner could use. Needs monitoring/adapter-values.yaml.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources: [autoscaler.yaml]
patches:
  # Otherwise each apply would set the number back.
  - target: {kind: Deployment, name: actor}
    patch: |
      - {op: remove, path: /spec/replicas}
