# Four shards, 32 actors, and a learner on two nodes of four GPUs.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: headrace
resources: [../../base]
components: [../../components/two-nodes]
patches:
  - path: learner.yaml
replicas:
  - {name: replay, count: 4}
  - {name: actor, count: 32}
images: # add newName: YOUR_REGISTRY/headrace-...
  - {name: headrace-replay, newTag: dev}
  - {name: headrace-cpu, newTag: dev}
  - {name: headrace-cuda, newTag: dev}
