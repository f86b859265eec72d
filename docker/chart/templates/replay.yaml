apiVersion: v1
kind: Service
metadata:
  name: replay
spec:
  clusterIP: None # the name resolves to every ready shard, and clients use them all
  selector: {app.kubernetes.io/component: replay}
  ports:
    - {name: grpc, port: 50051}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: replay
spec:
  serviceName: replay
  replicas: {{ .Values.replay.shards }}
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app.kubernetes.io/component: replay}
  template:
    metadata:
      labels:
        {{- include "headrace.labels" "replay" | nindent 8 }}
      {{- if include "headrace.experiment" . }}
      annotations: {checksum/experiment: {{ include "headrace.checksum" . }} }
      {{- end }}
    spec:
      {{- include "headrace.pod" (list . "replay") | nindent 6 }}
      terminationGracePeriodSeconds: 180 # for the last snapshot
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/component: replay}
      containers:
        - name: replay
          {{- include "headrace.container" (list . "replay") | nindent 10 }}
            - {name: snapshots, mountPath: /snapshots}
          args: [replay, /config/experiment.yaml, "--listen=0.0.0.0:50051", --snapshot-dir=/snapshots]
          ports:
            - {name: grpc, containerPort: 50051}
            - {name: metrics, containerPort: 9400}
          {{- include "headrace.probes" . | nindent 10 }}
  # Snapshots are of no use to the next run, which may have other spaces.
  persistentVolumeClaimRetentionPolicy: {whenDeleted: Delete}
  volumeClaimTemplates:
    - metadata: {name: snapshots}
      spec:
        {{- include "headrace.snapshotsClaim" . | nindent 8 }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: replay
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/component: replay}
