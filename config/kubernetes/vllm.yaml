# The replicas. `kubectl scale deployment/vllm --replicas=6` needs no change to the router.
apiVersion: v1
kind: Service
metadata:
  name: vllm
spec:
  clusterIP: None  # Headless: the name resolves to every ready pod, and the router chooses among them.
  selector: {app.kubernetes.io/name: vllm}
  ports:
    - {name: http, port: 8000}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: vllm
spec:
  replicas: 2
  selector:
    matchLabels: {app.kubernetes.io/name: vllm}
  strategy:
    # One cache is lost at a time, and an update needs no spare GPU.
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  progressDeadlineSeconds: 2400  # One pod's drain and its successor's start.
  template:
    metadata:
      labels: {app.kubernetes.io/name: vllm}
    spec:
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 660  # The sleep below, then --shutdown-timeout, and a margin.
      containers:
        - name: vllm
          image: vllm/vllm-openai:v0.36.0
          # Runs `vllm serve` with a CPU tier of the memory request, less 16 GiB for each GPU's processes. The
          # tier repeats the GPU cache, so it is left off below 80% of GPU memory.
          command:
            - sh
            - -c
            - |
              if [ -z "$CPU_TIER_GIB" ]; then
                CPU_TIER_GIB=$(nvidia-smi --query-gpu=memory.total --format=csv,noheader,nounits |
                  awk -v mib="$MEMORY_REQUEST_MIB" '{ gpu_mib += $1; mib -= 16384 }
                    END { print (gpu_mib > 0 && mib >= 0.8 * gpu_mib ? int(mib / 1024) : 0) }')
              fi
              case "$*" in *--kv[-_]offloading[-_]* | *--kv[-_]transfer[-_]config*) CPU_TIER_GIB=0 ;; esac
              echo "Default CPU tier: $CPU_TIER_GIB GiB."
              [ "$CPU_TIER_GIB" = 0 ] || set -- "$@" "--kv-offloading-size=$CPU_TIER_GIB"
              exec vllm serve "$@"
            - sh
          args:
            - Qwen/Qwen3-8B
            - --enable-prefix-caching
            - --enable-prompt-tokens-details
            - --shutdown-timeout=600
            - '--kv-events-config={"enable_kv_cache_events":true,"endpoint":"tcp://*:5557","replay_endpoint":"tcp://*:5657"}'
          env:
            - {name: CPU_TIER_GIB, value: ""}  # Overrides the tier's size. "0" turns the tier off.
            - name: MEMORY_REQUEST_MIB  # Not the limit, which defaults to the whole node's memory.
              valueFrom:
                resourceFieldRef: {resource: requests.memory, divisor: 1Mi}
            - name: HF_TOKEN  # Only a gated model needs it.
              valueFrom:
                secretKeyRef: {name: hugging-face, key: token, optional: true}
          ports:
            - {name: http, containerPort: 8000}
          resources:
            # Set this to a node's memory per GPU. A pod stays Pending until a node has that much unreserved.
            requests: {memory: 128Gi}
            limits: {nvidia.com/gpu: 1}
          lifecycle:
            # After SIGTERM vLLM aborts new requests, so the pod must first have left DNS, which is
            # cached for up to 30 s.
            preStop:
              sleep: {seconds: 40}
          startupProbe:  # 20 minutes to fetch and load the model.
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            failureThreshold: 240
          # Both have long timeouts. A busy replica responds slowly, and a restart costs its cache.
          readinessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 10
          livenessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 10
            failureThreshold: 6
          volumeMounts:
            - {name: shared-memory, mountPath: /dev/shm}
      volumes:
        - name: shared-memory
          emptyDir: {medium: Memory}  # Holds the CPU tier, so a sizeLimit must exceed it.
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: vllm
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: vllm}
---
# vLLM leaves some routes outside its own key, so only the router may call it.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: vllm
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: vllm}
  ingress:
    - ports: [{port: 8000}]
      from:  # Add your Prometheus here.
        - podSelector:
            matchLabels: {app.kubernetes.io/name: prefix-router}
    # KV events and their replay, a port for each data-parallel rank. They contain prompt tokens and have no
    # authentication, so add nothing here.
    - ports: [{port: 5557, endPort: 5756}]
      from:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: prefix-router}
