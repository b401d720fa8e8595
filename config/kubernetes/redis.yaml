# The routers share ownership and load here. They keep routing without it, so it needs no disk.
apiVersion: v1
kind: Service
metadata:
  name: prefix-router-redis
spec:
  selector: {app.kubernetes.io/name: prefix-router-redis}
  ports:
    - {name: redis, port: 6379}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: prefix-router-redis
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: prefix-router-redis}
  strategy: {type: Recreate}  # Two at once would split the routers between them.
  template:
    metadata:
      labels: {app.kubernetes.io/name: prefix-router-redis}
    spec:
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 999
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: redis
          image: redis:8-alpine
          args: [redis-server, --save, "", --maxmemory, 256mb, --maxmemory-policy, allkeys-lru]
          ports:
            - {name: redis, containerPort: 6379}
          resources:
            requests: {cpu: 100m, memory: 384Mi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          readinessProbe:
            tcpSocket: {port: redis}
---
# It has no password, so only the router may call it.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: prefix-router-redis
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: prefix-router-redis}
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: prefix-router}
