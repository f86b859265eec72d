{{- include "headrace.checkStrayJobs" . -}}
apiVersion: v1
kind: Service
metadata:
  name: learner
spec:
  clusterIP: None
  publishNotReadyAddresses: true # nodes must find each other before they can be ready
  selector: {app.kubernetes.io/component: learner}
  ports:
    - {name: rendezvous, port: 29500}
{{- if hasPrefix "/" .Values.run.out }}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: runs
  annotations: {helm.sh/resource-policy: keep} # it holds the checkpoints
spec:
  {{- include "headrace.runsClaim" . | nindent 2 }}
{{- end }}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: {{ include "headrace.job" . }}
spec:
  {{- include "headrace.jobSpec" . | replace "JOB_NAME-0.learner" (print (include "headrace.job" .) "-0.learner") | nindent 2 }}

{{- define "headrace.jobSpec" -}}
{{- $learner := .Values.learner }}
{{- $hasVolume := hasPrefix "/" .Values.run.out }}
{{- $args := list "learner" "/config/experiment.yaml" (print "--out=" (.Values.run.out | replace "$" "$$")) "--resume-or-start" -}}
completionMode: Indexed
completions: {{ $learner.nodes }}
parallelism: {{ $learner.nodes }}
backoffLimit: {{ $learner.backoffLimit }}
podReplacementPolicy: Failed # a successor waits until the last checkpoint is written
podFailurePolicy:
  rules:
    - action: Ignore # an eviction is no fault of the run's
      onPodConditions: [{type: DisruptionTarget, status: "True"}]
    - action: FailJob # a mistake in the settings would only be made again
      onExitCodes: {containerName: check, operator: In, values: [2]}
template:
  metadata:
    labels:
      {{- include "headrace.labels" "learner" | nindent 6 }}
    annotations:
      cluster-autoscaler.kubernetes.io/safe-to-evict: "false"
  spec:
    {{- include "headrace.pod" (list . "learner") | nindent 4 }}
      {{- if $hasVolume }}
      - {name: runs, persistentVolumeClaim: {claimName: runs}}
      {{- end }}
      {{- if $learner.gpus }}
      # NCCL needs more shared memory than a pod's 64 MB.
      - {name: shm, emptyDir: {medium: Memory, sizeLimit: 4Gi}}
      {{- end }}
    subdomain: learner
    restartPolicy: Never # which podFailurePolicy requires
    terminationGracePeriodSeconds: 190 # longer than torchrun gives its ranks
    initContainers:
      - name: check
        {{- include "headrace.container" (list . "learner") | nindent 8 }}
          {{- if $hasVolume }}
          - {name: runs, mountPath: /runs, readOnly: true}
          {{- end }}
        args: {{ append $args "--check" | toJson }}
    containers:
      - name: learner
        {{- include "headrace.container" (list . "learner") | nindent 8 }}
          {{- if $hasVolume }}
          - {name: runs, mountPath: /runs}
          {{- end }}
          {{- if $learner.gpus }}
          - {name: shm, mountPath: /dev/shm}
          {{- end }}
        command: [tini, --, torchrun, --no-python, headrace]
        args: {{ toJson $args }}
        ports:
          - {name: rendezvous, containerPort: 29500}
          - {name: metrics, containerPort: 9400}
          {{- range untilStep 1 (int $learner.gpus) 1 }}
          - {name: metrics-{{ . }}, containerPort: {{ add 9400 . }} }
          {{- end }}
        {{- include "headrace.probes" . | nindent 8 }}
{{- end }}
