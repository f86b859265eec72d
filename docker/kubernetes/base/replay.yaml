# Written by render.sh. Edit docker/chart/templates/replay.yaml instead.
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: replay
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/component: replay}
---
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
      labels:
        app.kubernetes.io/name: headrace
        app.kubernetes.io/component: replay
    spec:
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
      volumes:
        - {name: tmp, emptyDir: {sizeLimit: 1Gi }}
        - {name: config, configMap: {name: "experiment" }}
        - {name: certificate, secret: {secretName: replay-tls}}
      terminationGracePeriodSeconds: 180 # for the last snapshot
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/component: replay}
      containers:
        - name: replay
          image: "headrace-replay"
          imagePullPolicy: IfNotPresent
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          resources: {"limits":{"cpu":"1","memory":"768Mi"},"requests":{"cpu":"1","memory":"768Mi"}}
          env:
            - {name: HEADRACE_LOG_FORMAT, value: json}
            - {name: HEADRACE_METRICS, value: "0.0.0.0:9400"}
            - name: HEADRACE_TOKEN
              valueFrom: {secretKeyRef: {name: tokens, key: HEADRACE_TOKEN}}
            - name: HEADRACE_ACTOR_TOKEN
              valueFrom: {secretKeyRef: {name: tokens, key: HEADRACE_ACTOR_TOKEN}}
            - {name: HEADRACE_TLS_CERT, value: /certificate/tls.crt}
            - {name: HEADRACE_TLS_KEY, value: /certificate/tls.key}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
            - {name: config, mountPath: /config, readOnly: true}
            - {name: certificate, mountPath: /certificate, readOnly: true}
            - {name: snapshots, mountPath: /snapshots}
          args: [replay, /config/experiment.yaml, "--listen=0.0.0.0:50051", --snapshot-dir=/snapshots]
          ports:
            - {name: grpc, containerPort: 50051}
            - {name: metrics, containerPort: 9400}
          # The kubelet's gRPC probes cannot speak TLS; the metrics port is plain HTTP.
          startupProbe: # it may take 15 minutes: a rank has no port until every node has come
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 3
            timeoutSeconds: 5
            failureThreshold: 300
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 5
            timeoutSeconds: 5
  # Snapshots are of no use to the next run, which may have other spaces.
  persistentVolumeClaimRetentionPolicy: {whenDeleted: Delete}
  volumeClaimTemplates:
    - metadata: {name: snapshots}
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 2Gi }
