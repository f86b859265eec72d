{{- if include "headrace.isCentral" . }}
apiVersion: v1
kind: Service
metadata:
  name: inference
spec:
  {{- /* Chart 0.1.0 gave it an address when there were several replicas, and that cannot change. */}}
  {{- $live := include "headrace.live" (list . "v1" "Service" "inference") | fromJson }}
  {{- if eq (dig "spec" "clusterIP" "None" $live) "None" }}
  clusterIP: None # the name resolves to every ready replica, and actors call each in turn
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
