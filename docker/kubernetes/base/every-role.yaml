# What replay, actors and learner have in common.
- op: add
  path: /spec/template/spec/securityContext
  value:
    runAsNonRoot: true
    runAsUser: 10001
    runAsGroup: 10001
    fsGroup: 10001
    fsGroupChangePolicy: OnRootMismatch
    seccompProfile: {type: RuntimeDefault}
- op: add
  path: /spec/template/spec/containers/0/securityContext
  value:
    allowPrivilegeEscalation: false
    readOnlyRootFilesystem: true
    capabilities: {drop: [ALL]}
- {op: add, path: /spec/template/spec/automountServiceAccountToken, value: false}
# A Service named headrace-SOMETHING would otherwise set HEADRACE_* variables.
- {op: add, path: /spec/template/spec/enableServiceLinks, value: false}

- op: add
  path: /spec/template/spec/volumes/-
  value: {name: tmp, emptyDir: {sizeLimit: 1Gi}}
- op: add
  path: /spec/template/spec/containers/0/volumeMounts/-
  value: {name: tmp, mountPath: /tmp}

- op: add
  path: /spec/template/spec/containers/0/env/-
  value: {name: HEADRACE_LOG_FORMAT, value: json}
- op: add
  path: /spec/template/spec/containers/0/env/-
  value: {name: HEADRACE_METRICS, value: "0.0.0.0:9400"}
- op: add
  path: /spec/template/spec/containers/0/ports/-
  value: {name: metrics, containerPort: 9400}

# The kubelet's gRPC probes cannot speak TLS; the metrics port is plain HTTP.
# Starting may take 15 minutes: a rank has no port until every node has come.
- op: add
  path: /spec/template/spec/containers/0/startupProbe
  value:
    httpGet: {path: /healthz, port: metrics}
    periodSeconds: 3
    timeoutSeconds: 3
    failureThreshold: 300
- op: add
  path: /spec/template/spec/containers/0/livenessProbe
  value:
    httpGet: {path: /healthz, port: metrics}
    periodSeconds: 10
    timeoutSeconds: 5
    failureThreshold: 6
- op: add
  path: /spec/template/spec/containers/0/readinessProbe
  value:
    httpGet: {path: /readyz, port: metrics}
    periodSeconds: 5
    timeoutSeconds: 5
