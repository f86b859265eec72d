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
      labels: {app.kubernetes.io/component: actor}
      annotations:
        cluster-autoscaler.kubernetes.io/safe-to-evict: "true"
    spec:
      terminationGracePeriodSeconds: 15 # within what a spot node is given
      tolerations:
        - {key: cloud.google.com/gke-spot, operator: Exists, effect: NoSchedule}
        - {key: kubernetes.azure.com/scalesetpriority, operator: Exists, effect: NoSchedule}
        # An actor has nothing to wait for on a lost node. The default is 300 s.
        - {key: node.kubernetes.io/unreachable, operator: Exists, effect: NoExecute, tolerationSeconds: 20}
        - {key: node.kubernetes.io/not-ready, operator: Exists, effect: NoExecute, tolerationSeconds: 20}
      containers:
        - name: actor
          image: headrace-cpu
          args: [actor]
          env:
            - {name: HEADRACE_REPLAY, value: "replay:50051"}
            - {name: HEADRACE_TLS_CA, value: /tls/ca.pem}
            - name: HEADRACE_TOKEN
              valueFrom: {secretKeyRef: {name: tokens, key: HEADRACE_ACTOR_TOKEN}}
          ports: []
          resources:
            requests: {cpu: "1", memory: 1Gi}
            limits: {cpu: "1", memory: 1Gi}
          volumeMounts:
            - {name: tls, mountPath: /tls, readOnly: true}
      volumes:
        - {name: tls, secret: {secretName: authority}}
