# prefix-router serve --config config/router.yaml
# prefix-router check --config config/router.yaml
#
# Only `replicas` is required. The file is read again whenever it is saved.
# docs/configuration.md describes every key.

replicas:
  - http://127.0.0.1:8001
  - url: http://127.0.0.1:8002
    name: second              # Shown in X-Router-Replica and the log.
    weight: 1                 # Its capacity beside the others'.
    drain: false              # true finishes its streams and sends it nothing new.
    # api_key: "${VLLM_KEY}"  # If vLLM was started with --api-key.

listen: 127.0.0.1:8080        # Clients point here. 0.0.0.0:8080 opens it to the network.
admin_listen: 127.0.0.1:9080  # Metrics, status and the dashboard.
policy: prefix                # Or ring, least_load, round_robin.
slo: {ttft: 5, tpot: 0.05}    # Seconds to the first token, and for each token after it.
max_hold: 45                  # Seconds that a request may wait for room. 0 never holds one.
on_max_hold: dispatch         # Or reject: 429 with Retry-After.

# Or let DNS list the replicas: one for each address of the name.
# replicas: ["dns+http://vllm:8000"]

# Share ownership and load with other routers and workers, and keep ownership over a restart.
# redis: redis://127.0.0.1:6379/0
# workers: 2

# Ask clients for a key.
# api_keys: ["${ROUTER_KEY}"]

# Give each customer a cache of its own, and a share of the fleet.
# tenants:
#   acme: {api_keys: ["${ACME_KEY}"], weight: 2}
#   chat: {api_keys: ["${CHAT_KEY}"], priority: -10, slo: {ttft: 1}, max_hold: 5}
# salt_secret: "${SALT_SECRET}"

# tls: {cert: cert.pem, key: key.pem}
# cors_origins: ["https://chat.example.com"]
