# Written by render.sh. Edit docker/chart/templates/learner.yaml instead.
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: runs
  annotations: {helm.sh/resource-policy: keep} # it holds the checkpoints
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 10Gi }
---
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
---
apiVersion: batch/v1
kind: Job
metadata:
  name: learner
spec:
  completionMode: Indexed
  completions: 1
  parallelism: 1
  backoffLimit: 20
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
        app.kubernetes.io/name: headrace
        app.kubernetes.io/component: learner
      annotations:
        cluster-autoscaler.kubernetes.io/safe-to-evict: "false"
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
        - {name: tls, secret: {secretName: authority}}
        - {name: runs, persistentVolumeClaim: {claimName: runs}}
      subdomain: learner
      restartPolicy: Never # which podFailurePolicy requires
      terminationGracePeriodSeconds: 190 # longer than torchrun gives its ranks
      initContainers:
        - name: check
          image: "headrace-cpu"
          imagePullPolicy: IfNotPresent
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          resources: {"limits":{"cpu":"2","memory":"4Gi"},"requests":{"cpu":"2","memory":"4Gi"}}
          env:
            - {name: HEADRACE_LOG_FORMAT, value: json}
            - {name: HEADRACE_METRICS, value: "0.0.0.0:9400"}
            - name: HEADRACE_TOKEN
              valueFrom: {secretKeyRef: {name: tokens, key: HEADRACE_TOKEN}}
            - {name: HEADRACE_REPLAY, value: "replay:50051"}
            - {name: HEADRACE_TLS_CA, value: /tls/ca.pem}
            # torchrun reads each of its flags from a PET_ variable.
            - {name: PET_NNODES, value: "1" }
            - {name: PET_MASTER_ADDR, value: learner-0.learner}
            - {name: PET_MASTER_PORT, value: "29500"}
            - {name: TORCH_ELASTIC_SHUTDOWN_TIMEOUT, value: "180"} # for the ranks to save, after SIGTERM
            - name: PET_NODE_RANK
              valueFrom:
                fieldRef:
                  fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
            - {name: config, mountPath: /config, readOnly: true}
            - {name: tls, mountPath: /tls, readOnly: true}
            - {name: runs, mountPath: /runs, readOnly: true}
          args: ["learner","/config/experiment.yaml","--out=/runs/run","--resume-or-start","--check"]
      containers:
        - name: learner
          image: "headrace-cpu"
          imagePullPolicy: IfNotPresent
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          resources: {"limits":{"cpu":"2","memory":"4Gi"},"requests":{"cpu":"2","memory":"4Gi"}}
          env:
            - {name: HEADRACE_LOG_FORMAT, value: json}
            - {name: HEADRACE_METRICS, value: "0.0.0.0:9400"}
            - name: HEADRACE_TOKEN
              valueFrom: {secretKeyRef: {name: tokens, key: HEADRACE_TOKEN}}
            - {name: HEADRACE_REPLAY, value: "replay:50051"}
            - {name: HEADRACE_TLS_CA, value: /tls/ca.pem}
            # torchrun reads each of its flags from a PET_ variable.
            - {name: PET_NNODES, value: "1" }
            - {name: PET_MASTER_ADDR, value: learner-0.learner}
            - {name: PET_MASTER_PORT, value: "29500"}
            - {name: TORCH_ELASTIC_SHUTDOWN_TIMEOUT, value: "180"} # for the ranks to save, after SIGTERM
            - name: PET_NODE_RANK
              valueFrom:
                fieldRef:
                  fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
            - {name: config, mountPath: /config, readOnly: true}
            - {name: tls, mountPath: /tls, readOnly: true}
            - {name: runs, mountPath: /runs}
          command: [tini, --, torchrun, --no-python, headrace]
          args: ["learner","/config/experiment.yaml","--out=/runs/run","--resume-or-start"]
          ports:
            - {name: rendezvous, containerPort: 29500}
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
