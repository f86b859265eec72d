{{- /* All that outside simulators reach: the actors of a remote run, and `headrace serve`. */}}
{{- $servers := list }}
{{- if include "headrace.isRemote" . }}{{ $servers = append $servers "actor" }}{{ end }}
{{- if (.Values.serve).replicas }}{{ $servers = append $servers "serve" }}{{ end }}
{{- range $servers }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ . }}
  annotations: {{ toJson $.Values.simulators.service.annotations }}
spec:
  type: {{ $.Values.simulators.service.type }}
  selector: {app.kubernetes.io/component: {{ . }} }
  ports:
    - {name: grpc, port: 50060}
{{- end }}
{{- if and $servers .Values.networkPolicy.enabled }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: simulators
spec:
  podSelector:
    matchExpressions:
      - {key: app.kubernetes.io/component, operator: In, values: {{ toJson $servers }} }
  policyTypes: [Ingress]
  ingress:
    - from: {{ toJson .Values.simulators.from }}
      ports: [{port: 50060}]
{{- end }}
{{- if $servers }}
{{- range ternary (list "simulators" "simulator-tls") (list "simulators") .Values.tls.enabled }}
{{- include "headrace.checkMaker" (list $ "Secret" . $.Values.secrets.create "secrets.create=false") }}
{{- end }}
{{- end }}
{{- if and $servers .Values.secrets.create }}
{{- /* An upgrade keeps what simulators were given, unless the certificate needs other names. */}}
{{- $given := (include "headrace.live" (list . "v1" "Secret" "simulators") | fromJson).data | default dict }}
{{- $data := dict "HEADRACE_SIMULATOR_TOKEN" (get $given "HEADRACE_SIMULATOR_TOKEN" | default (randAlphaNum 40 | b64enc)) }}
{{- if .Values.tls.enabled }}
{{- $names := list "localhost" }}
{{- range list "actor" "serve" }}
{{- $names = concat $names (list . (print . "." $.Release.Namespace) (print . "." $.Release.Namespace ".svc")) }}
{{- end }}
{{- $names = concat $names .Values.simulators.hostnames }}
{{- $live := include "headrace.live" (list . "v1" "Secret" "simulator-tls") | fromJson }}
{{- $certificate := $live.data }}{{ $authority := get $given "ca.pem" }}
{{- if not (and $authority (eq (dig "metadata" "annotations" "headrace/names" "" $live) (join " " $names))) }}
{{- $ca := genCA "headrace-simulators-ca" 365 }}
{{- $signed := genSignedCert "headrace-policy" nil $names 365 $ca }}
{{- $authority = b64enc $ca.Cert }}
{{- $certificate = dict "tls.crt" (b64enc $signed.Cert) "tls.key" (b64enc $signed.Key) }}
{{- end }}
{{- $_ := set $data "ca.pem" $authority }}
---
apiVersion: v1
kind: Secret
metadata:
  name: simulator-tls
  annotations: {headrace/names: {{ join " " $names | quote }} }
type: kubernetes.io/tls
data: {{ toJson $certificate }}
{{- end }}
---
# This is all that a simulator needs, and it allows nothing but asking for actions.
apiVersion: v1
kind: Secret
metadata:
  name: simulators
data: {{ toJson $data }}
{{- end }}
{{- if (.Values.serve).replicas }}
{{- $hasVolume := hasPrefix "/" .Values.run.out }}
{{- $args := list "serve" (.Values.run.out | replace "$" "$$") "--listen=0.0.0.0:50060" (print "--checkpoint=" .Values.serve.checkpoint) }}
{{- if .Values.serve.follow }}{{ $args = append $args "--follow" }}{{ end }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: serve
spec:
  replicas: {{ .Values.serve.replicas }}
  selector:
    matchLabels: {app.kubernetes.io/component: serve}
  template:
    metadata:
      labels:
        {{- include "headrace.labels" "serve" | nindent 8 }}
      annotations:
        headrace/names: {{ join " " .Values.simulators.hostnames | quote }} # it reads its certificate once
    spec:
      {{- include "headrace.pod" (list . "serve") | nindent 6 }}
        {{- if $hasVolume }}
        - {name: runs, persistentVolumeClaim: {claimName: runs}}
        {{- end }}
      terminationGracePeriodSeconds: 15
      containers:
        - name: serve
          {{- include "headrace.container" (list . "serve") | nindent 10 }}
            {{- if $hasVolume }}
            - {name: runs, mountPath: /runs, readOnly: true}
            {{- end }}
          args: {{ toJson $args }}
          ports:
            - {name: grpc, containerPort: 50060}
            - {name: metrics, containerPort: 9400}
          {{- include "headrace.probes" . | nindent 10 }}
{{- end }}
