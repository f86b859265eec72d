{
  "env": {
    "id": "shop:Shop-v0"
  },
  "steps": 20000,
  "network": {
    "critic_only": [
      "demand"
    ]
  },
  "eval": {
    "every_steps": 20000,
    "episodes": 30
  }
}
