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
  replicas: 2
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app.kubernetes.io/component: replay}
  template:
    metadata:
      labels: {app.kubernetes.io/component: replay}
    spec:
      terminationGracePeriodSeconds: 60 # for the last snapshot
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/component: replay}
      containers:
        - name: replay
          image: headrace-replay
          args: [replay, /config/experiment.yaml, --listen=0.0.0.0:50051, --snapshot-dir=/snapshots]
          envFrom:
            - secretRef: {name: tokens}
          env:
            - {name: HEADRACE_TLS_CERT, value: /tls/tls.crt}
            - {name: HEADRACE_TLS_KEY, value: /tls/tls.key}
          ports:
            - {name: grpc, containerPort: 50051}
          resources: # the memory follows replay.max_bytes: see docs/deployment.md
            requests: {cpu: "1", memory: 768Mi}
            limits: {cpu: "1", memory: 768Mi}
          volumeMounts:
            - {name: config, mountPath: /config, readOnly: true}
            - {name: tls, mountPath: /tls, readOnly: true}
            - {name: snapshots, mountPath: /snapshots}
      volumes:
        - {name: config, configMap: {name: experiment}}
        - {name: tls, secret: {secretName: replay-tls}}
  # Snapshots are of no use to the next run, which may have other spaces.
  persistentVolumeClaimRetentionPolicy: {whenDeleted: Delete}
  volumeClaimTemplates:
    - metadata: {name: snapshots}
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 2Gi} # two snapshots, and one being written
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: replay
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/component: replay}
