apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: headrace
resources: [../gpu]
components: [../../components/autoscaler]
