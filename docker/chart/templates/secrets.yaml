{{- range ternary (list "tokens" "authority" "replay-tls") (list "tokens") .Values.tls.enabled }}
{{- include "headrace.checkMaker" (list $ "Secret" . $.Values.secrets.create "secrets.create=false") }}
{{- end }}
{{- if .Values.secrets.create }}
{{- /* An upgrade keeps what is there, since running pods have read it. */}}
{{- $tokens := (lookup "v1" "Secret" .Release.Namespace "tokens").data | default dict }}
apiVersion: v1
kind: Secret
metadata:
  name: tokens
data:
  {{- range list "HEADRACE_TOKEN" "HEADRACE_ACTOR_TOKEN" }}
  {{ . }}: {{ get $tokens . | default (randAlphaNum 40 | b64enc) }}
  {{- end }}
{{- if .Values.tls.enabled }}
{{- $authority := (lookup "v1" "Secret" .Release.Namespace "authority").data }}
{{- $server := (lookup "v1" "Secret" .Release.Namespace "replay-tls").data }}
{{- if not (and $authority $server) }}
{{- $ca := genCA "headrace-ca" 365 }}
{{- $signed := genSignedCert "headrace-server" nil (list "replay" "inference") 365 $ca }}
{{- $authority = dict "ca.pem" (b64enc $ca.Cert) }}
{{- $server = dict "tls.crt" (b64enc $signed.Cert) "tls.key" (b64enc $signed.Key) }}
{{- end }}
---
apiVersion: v1
kind: Secret
metadata:
  name: authority
data: {{ toJson $authority }}
---
apiVersion: v1
kind: Secret
metadata:
  name: replay-tls
type: kubernetes.io/tls
data: {{ toJson $server }}
{{- end }}
{{- end }}
