{{- if .Values.networkPolicy.enabled }}
# A pod that any policy selects takes only what some policy allows, and the first selects them all.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: metrics
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: headrace}
  policyTypes: [Ingress]
  ingress:
    - from:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: {{ .Values.networkPolicy.monitoringNamespace | quote }} }
      ports: [{port: 9400, endPort: 9407}] # one for each rank of a node
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: replay
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/component: replay}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchExpressions:
              - {key: app.kubernetes.io/component, operator: In, values: [actor, inference, learner]}
      ports: [{port: 50051}]
---
# torch.distributed has no authentication, and picks its ports at random.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: learner
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/component: learner}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/component: learner}
{{- if include "headrace.isCentral" . }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: inference
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/component: inference}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/component: actor}
      ports: [{port: 50052}]
{{- end }}
{{- end }}
