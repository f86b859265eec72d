# A pendulum whose velocity is hidden, so that SAC must infer it. Run it from this folder.
env:
  id: Pendulum-v1
  wrappers: [own_envs:HideVelocity]
steps: 20_000
network:
  memory: gru
algorithm: sac
