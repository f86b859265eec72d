# Central inference, with actors that have no torch. The experiment needs `actor.inference: central`.
services:
  inference:
    profiles: !reset []
  actor:
    image: headrace-actor-light
    build: {target: actor}
    pull_policy: never
    environment:
      HEADRACE_INFERENCE: inference:50052
