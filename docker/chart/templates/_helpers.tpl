{{/* A template that is about one role takes (list $ ROLE). */}}

{{- define "headrace.labels" -}}
app.kubernetes.io/name: headrace
app.kubernetes.io/component: {{ . }}
{{- end }}

{{- define "headrace.answersSimulators" -}}
{{- if or (eq (last .) "serve") (and (eq (last .) "actor") (include "headrace.isRemote" (first .))) }}true{{ end }}
{{- end }}

{{/* The start of a pod's spec. Its last key is `volumes`, so a role can add to them. */}}
{{- define "headrace.pod" -}}
{{- $ := first . }}{{ $role := last . }}{{ $own := index $.Values $role -}}
automountServiceAccountToken: false
# A Service named headrace-SOMETHING would otherwise set HEADRACE_* variables.
enableServiceLinks: false
securityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
{{- with $.Values.image.pullSecrets }}
imagePullSecrets: {{ toJson . }}
{{- end }}
{{- range $key, $value := pick $own "nodeSelector" "affinity" "serviceAccountName" }}
{{ $key }}: {{ toJson $value }}
{{- end }}
{{- $tolerations := $own.tolerations | default list }}
{{- if $own.gpus }}
{{- $tolerations = append $tolerations (dict "key" "nvidia.com/gpu" "operator" "Exists" "effect" "NoSchedule") }}
{{- end }}
{{- with $tolerations }}
tolerations:
  {{- range . }}
  - {{ toJson . }}
  {{- end }}
{{- end }}
volumes:
  - {name: tmp, emptyDir: {sizeLimit: {{ $own.tmpSize | default "1Gi" }} }}
  {{- if has $role (list "replay" "learner") }}
  - {name: config, configMap: {name: {{ $.Values.experimentConfigMap | default "experiment" | quote }} }}
  {{- end }}
  {{- if $.Values.tls.enabled }}
  {{- if not (has $role (list "replay" "serve")) }}
  - {name: tls, secret: {secretName: authority}}
  {{- end }}
  {{- if include "headrace.answersSimulators" . }}
  - {name: simulator-tls, secret: {secretName: simulator-tls}}
  {{- end }}
  {{- if has $role (list "replay" "inference") }}
  - {name: certificate, secret: {secretName: replay-tls}}
  {{- end }}
  {{- end }}
{{- end }}

{{/* The start of a container. Its last key is `volumeMounts`, so a role can add to them. */}}
{{- define "headrace.container" -}}
{{- $ := first . }}{{ $role := last . }}{{ $own := index $.Values $role }}
{{- $target := "cpu" }}
{{- if eq $role "replay" }}{{ $target = "replay" }}
{{- else if $own.gpus }}{{ $target = "cuda" }}
{{- else if and (eq $role "actor") (include "headrace.isCentral" $) }}{{ $target = "actor" }}
{{- end }}
{{- $image := printf "%sheadrace-%s" $.Values.image.prefix $target }}
{{- with $.Values.image.tag }}{{ $image = printf "%s:%s" $image . }}{{ end -}}
image: {{ $own.image | default $image | quote }}
imagePullPolicy: {{ $.Values.image.pullPolicy }}
terminationMessagePolicy: FallbackToLogsOnError
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- $resources := deepCopy $own.resources }}
{{- if $own.gpus }}{{ $_ := merge $resources (dict "limits" (dict "nvidia.com/gpu" $own.gpus)) }}{{ end }}
resources: {{ toJson $resources }}
{{- with $own.envFrom }}
envFrom: {{ toJson . }}
{{- end }}
env:
  {{- $variables := include "headrace.variables" . }}
  {{- if $own.env }}
  {{- /* Helm 4 refuses a name that stands twice, so the user's takes the place of the chart's. */}}
  {{- $given := dict }}{{ range $own.env }}{{ $_ := set $given .name true }}{{ end }}
  {{- range fromYamlArray $variables }}
  {{- if not (hasKey $given .name) }}
  - {{ toJson . }}
  {{- end }}
  {{- end }}
  {{- range $own.env }}
  - {{ toJson . }}
  {{- end }}
  {{- else }}
  {{- $variables | nindent 2 }}
  {{- end }}
volumeMounts:
  - {name: tmp, mountPath: /tmp}
  {{- if has $role (list "replay" "learner") }}
  - {name: config, mountPath: /config, readOnly: true}
  {{- end }}
  {{- if $.Values.tls.enabled }}
  {{- if not (has $role (list "replay" "serve")) }}
  - {name: tls, mountPath: /tls, readOnly: true}
  {{- end }}
  {{- if include "headrace.answersSimulators" . }}
  - {name: simulator-tls, mountPath: /simulator-tls, readOnly: true}
  {{- end }}
  {{- if has $role (list "replay" "inference") }}
  - {name: certificate, mountPath: /certificate, readOnly: true}
  {{- end }}
  {{- end }}
{{- end }}

{{- define "headrace.variables" -}}
{{- $ := first . }}{{ $role := last . -}}
- {name: HEADRACE_LOG_FORMAT, value: json}
- {name: HEADRACE_METRICS, value: "0.0.0.0:9400"}
{{- if include "headrace.answersSimulators" . }}
- name: HEADRACE_SIMULATOR_TOKEN
  valueFrom: {secretKeyRef: {name: simulators, key: HEADRACE_SIMULATOR_TOKEN}}
{{- if $.Values.tls.enabled }}
- {name: HEADRACE_SIMULATOR_TLS_CERT, value: /simulator-tls/tls.crt}
- {name: HEADRACE_SIMULATOR_TLS_KEY, value: /simulator-tls/tls.key}
{{- end }}
{{- end }}
{{- if ne $role "serve" }}
{{- include "headrace.replayVariables" . | nindent 0 }}
{{- end }}
{{- if eq $role "learner" }}
{{- include "headrace.torchrun" $ | nindent 0 }}
{{- end }}
{{- end }}

{{- define "headrace.replayVariables" -}}
{{- $ := first . }}{{ $role := last . -}}
- name: HEADRACE_TOKEN
  {{- $isActing := has $role (list "actor" "inference") }}
  valueFrom: {secretKeyRef: {name: tokens, key: HEADRACE_{{ if $isActing }}ACTOR_{{ end }}TOKEN}}
{{- if eq $role "replay" }}
- name: HEADRACE_ACTOR_TOKEN
  valueFrom: {secretKeyRef: {name: tokens, key: HEADRACE_ACTOR_TOKEN}}
{{- else }}
- {name: HEADRACE_REPLAY, value: "replay:50051"}
{{- end }}
{{- if and $isActing $.Values.allowImport }}
- {name: HEADRACE_ALLOW_IMPORT, value: {{ join " " $.Values.allowImport | quote }} }
{{- end }}
{{- if $.Values.tls.enabled }}
{{- if ne $role "replay" }}
- {name: HEADRACE_TLS_CA, value: /tls/ca.pem}
{{- end }}
{{- if has $role (list "replay" "inference") }}
- {name: HEADRACE_TLS_CERT, value: /certificate/tls.crt}
- {name: HEADRACE_TLS_KEY, value: /certificate/tls.key}
{{- end }}
{{- end }}
{{- end }}

{{- define "headrace.probes" -}}
# The kubelet's gRPC probes cannot speak TLS; the metrics port is plain HTTP.
startupProbe: # it may take 15 minutes: a rank has no port until every node has come
  httpGet: {path: /healthz, port: metrics}
  periodSeconds: 3
  timeoutSeconds: {{ .Values.probes.timeoutSeconds }}
  failureThreshold: 300
livenessProbe:
  httpGet: {path: /healthz, port: metrics}
  periodSeconds: 10
  timeoutSeconds: {{ .Values.probes.timeoutSeconds }}
  failureThreshold: 6
readinessProbe:
  httpGet: {path: /readyz, port: metrics}
  periodSeconds: 5
  timeoutSeconds: {{ .Values.probes.timeoutSeconds }}
{{- end }}

{{/*
A Job cannot be changed, so another spec or experiment makes another Job, which resumes the run. The
spec holds the name, and so has a stand-in for it until the name is known.
*/}}
{{- define "headrace.job" -}}
{{- $spec := include "headrace.jobSpec" . | fromYaml -}}
learner-{{ list $spec (include "headrace.checksum" .) | toJson | sha256sum | trunc 8 }}
{{- end }}

{{- define "headrace.torchrun" -}}
# torchrun reads each of its flags from a PET_ variable.
- {name: PET_NNODES, value: {{ .Values.learner.nodes | quote }} }
- {name: PET_MASTER_ADDR, value: JOB_NAME-0.learner}
- {name: PET_MASTER_PORT, value: "29500"}
- {name: TORCH_ELASTIC_SHUTDOWN_TIMEOUT, value: "180"} # for the ranks to save, after SIGTERM
- name: PET_NODE_RANK
  valueFrom:
    fieldRef:
      fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
{{- if .Values.learner.gpus }}
- {name: PET_NPROC_PER_NODE, value: gpu}
- {name: HEADRACE_SET, value: learner.device=cuda} # with `auto`, a missing driver would mean the CPU
{{- end }}
{{- end }}
