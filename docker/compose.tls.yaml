# TLS between the servers and their clients. Run ./make-secrets.sh first.
services:
  replay: &server
    environment:
      HEADRACE_TLS_CERT: /run/secrets/server.pem
      HEADRACE_TLS_KEY: /run/secrets/server.key
    secrets: [server.pem, server.key]
  replay-2: *server
  learner: &client
    environment:
      HEADRACE_TLS_CA: /run/secrets/ca.pem
    secrets: [ca.pem]
  learner-2: *client
  actor: *client
  inference:
    environment:
      HEADRACE_TLS_CA: /run/secrets/ca.pem
      HEADRACE_TLS_CERT: /run/secrets/server.pem
      HEADRACE_TLS_KEY: /run/secrets/server.key
    secrets: [ca.pem, server.pem, server.key]

secrets:
  ca.pem: {file: ./inputs/secrets/ca.pem}
  server.pem: {file: ./inputs/secrets/server.pem}
  server.key: {file: ./inputs/secrets/server.key}
