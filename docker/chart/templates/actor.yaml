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
        {{- if include "headrace.isRemote" . }}
        headrace/names: {{ join " " .Values.simulators.hostnames | quote }} # it reads its certificate once
        {{- end }}
    spec:
      {{- include "headrace.pod" (list . "actor") | nindent 6 }}
      terminationGracePeriodSeconds: 15 # within what a spot node is given
      containers:
        - name: actor
          {{- include "headrace.container" (list . "actor") | nindent 10 }}
          args: [actor{{ if include "headrace.isCentral" . }}, "--inference=inference:50052"{{ end }}{{ if include "headrace.isRemote" . }}, "--listen=0.0.0.0:50060"{{ end }}]
          ports:
            {{- if include "headrace.isRemote" . }}
            - {name: grpc, containerPort: 50060}
            {{- end }}
            - {name: metrics, containerPort: 9400}
          {{- include "headrace.probes" . | nindent 10 }}
