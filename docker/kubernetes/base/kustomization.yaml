apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: headrace
resources:
  - ../../inputs
  - namespace.yaml
  - replay.yaml
  - actor.yaml
  - learner.yaml
  - network-policy.yaml
labels:
  - pairs: {app.kubernetes.io/name: headrace}
    includeTemplates: true
