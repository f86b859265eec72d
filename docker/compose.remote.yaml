# Training from outside simulators, which call port 50060. The experiment needs `env.id: remote`.
services:
  actor:
    environment:
      HEADRACE_LISTEN: 0.0.0.0:50060
      HEADRACE_SIMULATOR_TOKEN: ${HEADRACE_SIMULATOR_TOKEN:?set it, or run ./make-secrets.sh}
    ports: ["${SIMULATOR_BIND:-127.0.0.1}:50060:50060"]
    deploy:
      replicas: 1 # a host's port leads to one container
