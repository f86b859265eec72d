apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: headrace
resources: [../cpu]
components: [../../components/two-nodes]
