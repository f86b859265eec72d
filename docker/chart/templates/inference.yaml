{{- if include "headrace.isCentral" . }}
apiVersion: v1
kind: Service
metadata:
  name: inference
spec:
  {{- if eq (int .Values.inference.replicas) 1 }}
  clusterIP: None # with more, the Service spreads the actors' connections over them
  {{- end }}
  selector: {app.kubernetes.io/component: inference}
  ports:
    - {name: grpc, port: 50052}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: inference
spec:
  replicas: {{ .Values.inference.replicas }}
  strategy: {type: Recreate} # a successor may need the same GPU
  selector:
    matchLabels: {app.kubernetes.io/component: inference}
  template:
    metadata:
      labels:
        {{- include "headrace.labels" "inference" | nindent 8 }}
    spec:
      {{- include "headrace.pod" (list . "inference") | nindent 6 }}
      terminationGracePeriodSeconds: 15
      containers:
        - name: inference
          {{- include "headrace.container" (list . "inference") | nindent 10 }}
          args: [inference, "--listen=0.0.0.0:50052"]
          ports:
            - {name: grpc, containerPort: 50052}
            - {name: metrics, containerPort: 9400}
          {{- include "headrace.probes" . | nindent 10 }}
{{- end }}
