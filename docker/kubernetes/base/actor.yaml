# Written by render.sh. Edit docker/chart/templates/actor.yaml instead.
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: actor
spec:
  replicas: 4
  selector:
    matchLabels: {app.kubernetes.io/component: actor}
  template:
    metadata:
      labels:
        app.kubernetes.io/name: headrace
        app.kubernetes.io/component: actor
      annotations:
        cluster-autoscaler.kubernetes.io/safe-to-evict: "true"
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
      tolerations:
        - {"effect":"NoSchedule","key":"cloud.google.com/gke-spot","operator":"Exists"}
        - {"effect":"NoSchedule","key":"kubernetes.azure.com/scalesetpriority","operator":"Exists"}
        - {"effect":"NoExecute","key":"node.kubernetes.io/unreachable","operator":"Exists","tolerationSeconds":20}
        - {"effect":"NoExecute","key":"node.kubernetes.io/not-ready","operator":"Exists","tolerationSeconds":20}
      volumes:
        - {name: tmp, emptyDir: {sizeLimit: 1Gi }}
        - {name: tls, secret: {secretName: authority}}
      terminationGracePeriodSeconds: 15 # within what a spot node is given
      containers:
        - name: actor
          image: "headrace-cpu"
          imagePullPolicy: IfNotPresent
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          resources: {"limits":{"cpu":"1","memory":"1Gi"},"requests":{"cpu":"1","memory":"1Gi"}}
          env:
            - {name: HEADRACE_LOG_FORMAT, value: json}
            - {name: HEADRACE_METRICS, value: "0.0.0.0:9400"}
            - name: HEADRACE_TOKEN
              valueFrom: {secretKeyRef: {name: tokens, key: HEADRACE_ACTOR_TOKEN}}
            - {name: HEADRACE_REPLAY, value: "replay:50051"}
            - {name: HEADRACE_TLS_CA, value: /tls/ca.pem}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
            - {name: tls, mountPath: /tls, readOnly: true}
          args: [actor]
          ports:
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
