# Kustomize reads only files below a kustomization, so this one lies beside what compose also uses.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
configMapGenerator:
  - name: experiment
    files: [experiment.yaml]
secretGenerator: # run ../make-secrets.sh first
  - name: tokens
    envs: [secrets/tokens.env]
  - name: authority
    files: [secrets/ca.pem]
  - name: replay-tls
    type: kubernetes.io/tls
    files: [tls.crt=secrets/server.pem, tls.key=secrets/server.key]
