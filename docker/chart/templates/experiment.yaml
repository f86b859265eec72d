{{- if eq (empty .Values.experiment) (empty .Values.experimentConfigMap) }}
{{- fail "Say what to train with one of `--set-file experiment=FILE.yaml` and experimentConfigMap." }}
{{- end }}
{{- if has .Values.experimentConfigMap (list "" "experiment") }}
{{- include "headrace.checkMaker" (list . "ConfigMap" "experiment" (empty .Values.experimentConfigMap) "experimentConfigMap=experiment") }}
{{- end }}
{{- if .Values.experiment }}
{{- $_ := include "headrace.checkReading" (list "experiment" .Values.experiment) }}
{{- if and (kindIs "map" .Values.experiment) (hasPrefix "v3." .Capabilities.HelmVersion.Version) }}
{{- $before := include "headrace.storedExperiment" (list . "experiment") | fromYaml }}
{{- include "headrace.checkNulls" (list . "experiment" $before .Values.experiment) }}
{{- end }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: experiment
data:
  experiment.yaml: {{ include "headrace.experiment" . | toJson }}
{{- end }}
