apiVersion: v2
name: headrace
description: One reinforcement learning run, with its replay shards, actors and learner
type: application
version: 0.2.0
appVersion: dev
kubeVersion: ">=1.29.0-0"
