# docker compose --profile gpu up                             Two vLLM replicas, one GPU each
# docker compose --profile no-gpu up --scale simulated=6      Simulated replicas; four without --scale
# docker compose --profile no-gpu --profile locust up         With locust, at http://127.0.0.1:8089
#
# Choose one of gpu and no-gpu: the router finds both kinds of replica by one name. Neither Redis nor a
# replica is published, since neither checks who is calling.
name: prefix-router

x-vllm: &vllm
  image: vllm/vllm-openai:v0.36.0
  profiles: [gpu]
  # Runs `vllm serve`, with a CPU tier sized from this host's memory.
  entrypoint: [python3, -m, replicas.entrypoint]
  working_dir: /opt/prefix-router
  command:
    - ${MODEL:-Qwen/Qwen3-8B}
    - --enable-prefix-caching
    - --enable-prompt-tokens-details
    - --shutdown-timeout=600  # Without it, SIGTERM aborts every running request.
    - '--kv-events-config={"enable_kv_cache_events":true,"endpoint":"tcp://*:5557","replay_endpoint":"tcp://*:5657"}'
  stop_grace_period: 11m
  environment:
    - HF_TOKEN
    - CPU_TIER_GIB  # Overrides the tier's size for each replica. 0 turns the tier off.
    - REPLICA_COUNT=2  # The vllm-N services, which share the host's memory.
  volumes: ["models:/root/.cache/huggingface", "./replicas:/opt/prefix-router/replicas:ro"]
  networks:
    replicas: &replica-alias {aliases: [replica.prefix-router.internal]}
    model-downloads: {}
  ipc: host  # The CPU tier is in /dev/shm.
  restart: unless-stopped
  healthcheck:
    test: [CMD, curl, --fail, --silent, "http://127.0.0.1:8000/health"]
    start_period: 20m

services:
  router:
    build: {context: ., target: router}
    command: [serve, --config, /etc/prefix-router/router.yaml]
    # The directory, not the file: an editor that saves by renaming would break a mount of the file.
    volumes: ["./config/compose:/etc/prefix-router:ro"]
    ports: ["127.0.0.1:8080:8080", "127.0.0.1:9080:9080"]
    networks: [default, replicas]
    # Compose stops services in reverse order, so the replicas outlive the router's drain.
    depends_on:
      redis: {condition: service_started}
      vllm-0: &if-enabled {condition: service_started, required: false}
      vllm-1: *if-enabled
      simulated: *if-enabled
    restart: unless-stopped
    stop_grace_period: 10m  # The router waits for every stream, so this is the only limit.
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8080/ready')"]
      start_period: 20m

  redis:
    image: redis:8-alpine
    command: [redis-server, --save, "", --maxmemory, 256mb, --maxmemory-policy, allkeys-lru]
    restart: unless-stopped

  # A service for each GPU, since --scale would give every copy the same one. For more, copy this and
  # raise REPLICA_COUNT.
  vllm-0:
    <<: *vllm
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, device_ids: ["0"], capabilities: [gpu]}]

  vllm-1:
    <<: *vllm
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, device_ids: ["1"], capabilities: [gpu]}]

  simulated:
    build: {context: ., target: router}
    profiles: [no-gpu]
    command: [replica, --host, 0.0.0.0, --port, "8000"]
    networks: {replicas: *replica-alias}
    scale: 4

  locust:
    build: {context: ., target: loadtests}
    profiles: [locust]
    command: [--host, "http://router:8080", --users, "20"]
    ports: ["127.0.0.1:8089:8089"]
    depends_on: [router]

# KV events contain prompt tokens and have no authentication. Attach nothing else to these two networks.
networks:
  replicas: {internal: true}
  model-downloads: {}

volumes:
  models:
