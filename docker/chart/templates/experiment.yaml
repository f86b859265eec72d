{{- if eq (empty .Values.experiment) (empty .Values.experimentConfigMap) }}
{{- fail "Say what to train with one of `--set-file experiment=FILE.yaml` and experimentConfigMap." }}
{{- end }}
{{- if .Values.experiment }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: experiment
data:
  experiment.yaml: {{ include "headrace.experiment" . | toJson }}
{{- end }}
