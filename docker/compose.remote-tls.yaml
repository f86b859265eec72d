# TLS between outside simulators and the actor or `serve`. Run ./make-secrets.sh first.
services:
  actor: &server
    environment:
      HEADRACE_SIMULATOR_TLS_CERT: /run/secrets/simulators.pem
      HEADRACE_SIMULATOR_TLS_KEY: /run/secrets/simulators.key
    secrets: [simulators.pem, simulators.key]
  serve: *server

secrets:
  simulators.pem: {file: ./inputs/secrets/simulators.pem}
  simulators.key: {file: ./inputs/secrets/simulators.key}
