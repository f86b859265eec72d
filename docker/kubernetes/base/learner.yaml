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
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: runs
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 10Gi}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: learner
spec:
  completionMode: Indexed
  completions: 1
  parallelism: 1
  backoffLimit: 20 # one fault restarts every node, and each of those restarts counts
  podReplacementPolicy: Failed # a successor waits until the last checkpoint is written
  template:
    metadata:
      labels: {app.kubernetes.io/component: learner}
      annotations:
        cluster-autoscaler.kubernetes.io/safe-to-evict: "false"
    spec:
      subdomain: learner
      restartPolicy: OnFailure # in place, so a node keeps its GPUs and its address
      terminationGracePeriodSeconds: 60 # longer than the 30 s that torchrun gives its ranks
      containers:
        - name: learner
          image: headrace-cpu
          command: [tini, --, torchrun, --no-python, headrace]
          args: [learner, /config/experiment.yaml, --out=/runs/run, --resume-or-start]
          env:
            - {name: HEADRACE_REPLAY, value: "replay:50051"}
            - {name: HEADRACE_TLS_CA, value: /tls/ca.pem}
            - name: HEADRACE_TOKEN
              valueFrom: {secretKeyRef: {name: tokens, key: HEADRACE_TOKEN}}
            # torchrun reads each of its flags from a PET_ variable.
            - {name: PET_NNODES, value: "1"}
            - {name: PET_MASTER_ADDR, value: learner-0.learner}
            - {name: PET_MASTER_PORT, value: "29500"}
            - name: PET_NODE_RANK
              valueFrom:
                fieldRef:
                  fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
          ports:
            - {name: rendezvous, containerPort: 29500}
          resources:
            requests: {cpu: "2", memory: 4Gi}
            limits: {cpu: "2", memory: 4Gi}
          volumeMounts:
            - {name: config, mountPath: /config, readOnly: true}
            - {name: tls, mountPath: /tls, readOnly: true}
            - {name: runs, mountPath: /runs}
      volumes:
        - {name: config, configMap: {name: experiment}}
        - {name: tls, secret: {secretName: authority}}
        - {name: runs, persistentVolumeClaim: {claimName: runs}}
