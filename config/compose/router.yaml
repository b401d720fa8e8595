# The router's settings under docker compose. Saving this file reloads them.
listen: 0.0.0.0:8080        # Inside the container. Compose publishes both ports on loopback only.
admin_listen: 0.0.0.0:9080
redis: redis://redis:6379/0
replicas:
  - dns+http://replica.prefix-router.internal:8000  # Every container that has this alias.
