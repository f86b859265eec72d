# Two shards, four actors, and a learner on one node's CPUs.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: headrace
resources: [../../base]
images: # add newName: YOUR_REGISTRY/headrace-...
  - {name: headrace-replay, newTag: dev}
  - {name: headrace-cpu, newTag: dev}
