{{/* The experiment's text. That of a ConfigMap of the user's own is known only with a cluster. */}}
{{- define "headrace.experiment" -}}
{{- if .Values.experimentConfigMap }}
{{- include "headrace.storedExperiment" (list . .Values.experimentConfigMap) }}
{{- else if kindIs "string" .Values.experiment }}{{ .Values.experiment }}
{{- else if .Values.experiment }}{{ toYaml .Values.experiment }}
{{- end }}
{{- end }}

{{- define "headrace.storedExperiment" -}}
{{- include "headrace.live" (list (first .) "v1" "ConfigMap" (last .)) | fromJson | dig "data" "experiment.yaml" "" }}
{{- end }}

{{/* Servers and the learner read the experiment only when they start. */}}
{{- define "headrace.checksum" -}}
{{ include "headrace.experiment" . | sha256sum | trunc 16 | quote }}
{{- end }}

{{/* fromYaml goes through JSON, and gives up on a text that holds infinity or NaN. */}}
{{- define "headrace.finiteExperiment" -}}
{{ regexReplaceAll "(?i)\\.(inf|nan)\\b" (include "headrace.experiment" .) "0" }}
{{- end }}

{{- define "headrace.isRemote" -}}
{{- $env := (include "headrace.finiteExperiment" . | fromYaml).env }}
{{- if and (kindIs "map" $env) (eq (toString $env.id) "remote") }}true{{ end }}
{{- end }}

{{- define "headrace.isCentral" -}}
{{- $actor := (include "headrace.finiteExperiment" . | fromYaml).actor }}
{{- if and (kindIs "map" $actor) (eq (toString $actor.inference) "central") }}true{{ end }}
{{- end }}

{{/*
Helm reads a values file as YAML 1.1, and each number as a float, before the chart sees it. This takes
(list PLACE VALUE), and fails where that has lost what was written. It gives a line for each boolean
among `args`, which may have been a word.
*/}}
{{- define "headrace.checkReading" -}}
{{- $place := first . }}{{ $value := last . }}
{{- $asFile := "give the experiment with `--set-file experiment=FILE.yaml`, which Helm does not read" }}
{{- if kindIs "map" $value }}
{{- range $key, $inner := $value }}
{{- with get (dict "true" "y, Y, yes or on" "false" "n, N, no or off") $key }}
{{- fail (printf "%s has the key %s. That is how Helm, which reads YAML 1.1, takes a bare %s. Quote the key, as in \"%s\": 3, or %s." $place $key . (ternary "Y" "N" (eq $key "true")) $asFile) }}
{{- end }}
{{- include "headrace.checkReading" (list (print $place "." $key) $inner) }}
{{- end }}
{{- else if kindIs "slice" $value }}
{{- range $index, $inner := $value }}
{{- include "headrace.checkReading" (list (printf "%s[%d]" $place $index) $inner) }}
{{- end }}
{{- else if kindIs "float64" $value }}
{{- /* A round number, such as 1e18 for no limit, was surely written so. A seed may not have been. */}}
{{- $isRound := and (eq (printf "%.3e" $value | float64) $value) (not (hasSuffix "seed" $place)) }}
{{- if and (or (ge $value 9007199254740992.0) (le $value -9007199254740992.0)) (not $isRound) }}
{{- fail (printf "%s has become %.0f: Helm reads the numbers of a values file as floats, which lose digits from 2^53 on. Set it with `--set %s=NUMBER`, or %s." $place $value $place $asFile) }}
{{- end }}
{{- else if and (kindIs "bool" $value) (contains ".args." $place) }}
- {{ $place }}: {{ $value }}
{{- end }}
{{- end }}

{{/* Takes (list $ PLACE BEFORE NOW). With --reuse-values, Helm 3 drops each key whose value is null. */}}
{{- define "headrace.checkNulls" -}}
{{- $ := first . }}{{ $place := index . 1 }}{{ $now := last . }}
{{- range $key, $before := index . 2 }}
{{- if and (kindIs "invalid" $before) (not (hasKey $now $key)) }}
{{- fail (printf "%s.%s was null and is now missing, so it would take its default. Helm 3 drops nulls with --reuse-values: use --reset-then-reuse-values. If you removed it yourself, first run `kubectl -n %s delete configmap experiment`." $place $key $.Release.Namespace) }}
{{- else if and (kindIs "map" $before) (kindIs "map" (get $now $key)) }}
{{- include "headrace.checkNulls" (list $ (print $place "." $key) $before (get $now $key)) }}
{{- end }}
{{- end }}
{{- end }}
