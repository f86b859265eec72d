{{- if .Values.actor.autoscaler.enabled }}
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: actor
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: actor}
  minReplicas: {{ .Values.actor.autoscaler.minReplicas }}
  maxReplicas: {{ .Values.actor.autoscaler.maxReplicas }}
  metrics:
    - type: External
      external:
        metric: {name: headrace_actors_wanted}
        target: {type: AverageValue, averageValue: "1"} # so replicas = the metric
  behavior: # a new actor takes a while to show in the metric
    scaleUp:
      stabilizationWindowSeconds: 60
      policies: [{type: Percent, value: 100, periodSeconds: 60}]
    scaleDown:
      stabilizationWindowSeconds: 300
{{- end }}
