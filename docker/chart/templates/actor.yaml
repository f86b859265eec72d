apiVersion: apps/v1
kind: Deployment
metadata:
  name: actor
spec:
  {{- if not .Values.actor.autoscaler.enabled }}
  replicas: {{ .Values.actor.replicas }}
  {{- end }}
  selector:
    matchLabels: {app.kubernetes.io/component: actor}
  template:
    metadata:
      labels:
        {{- include "headrace.labels" "actor" | nindent 8 }}
      annotations:
        cluster-autoscaler.kubernetes.io/safe-to-evict: "true"
    spec:
      {{- include "headrace.pod" (list . "actor") | nindent 6 }}
      terminationGracePeriodSeconds: 15 # within what a spot node is given
      containers:
        - name: actor
          {{- include "headrace.container" (list . "actor") | nindent 10 }}
          args: [actor{{ if include "headrace.isCentral" . }}, "--inference=inference:50052"{{ end }}]
          ports:
            - {name: metrics, containerPort: 9400}
          {{- include "headrace.probes" . | nindent 10 }}
