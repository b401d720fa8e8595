# Two routers. Clients in the cluster use http://prefix-router:8080.
apiVersion: v1
kind: ConfigMap
metadata:
  name: prefix-router
data:
  router.yaml: |
    listen: 0.0.0.0:8080
    admin_listen: 0.0.0.0:9080
    redis: redis://prefix-router-redis:6379/0
    replicas:
      - dns+http://vllm.${NAMESPACE}.svc:8000
---
apiVersion: v1
kind: Service
metadata:
  name: prefix-router
spec:
  selector: {app.kubernetes.io/name: prefix-router}
  ports:
    - {name: http, port: 8080}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: prefix-router
spec:
  replicas: 2
  selector:
    matchLabels: {app.kubernetes.io/name: prefix-router}
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  template:
    metadata:
      labels: {app.kubernetes.io/name: prefix-router}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "9080"}
    spec:
      automountServiceAccountToken: false
      # The router waits for every stream however long it takes, so this is the only limit.
      terminationGracePeriodSeconds: 660
      securityContext:
        runAsNonRoot: true
        runAsUser: 65534
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: router
          image: prefix-router:0.1.0  # Build the Dockerfile, push it to your registry, and name it here.
          args: [serve, --config, /etc/prefix-router/router.yaml]
          env:
            - name: NAMESPACE
              valueFrom:
                fieldRef: {fieldPath: metadata.namespace}
          ports:
            - {name: http, containerPort: 8080}
            - {name: admin, containerPort: 9080}
          resources:
            requests: {cpu: 1, memory: 512Mi}  # No CPU limit: throttling would delay tokens.
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          lifecycle:
            # SIGTERM closes the port, so the Service must first have stopped sending connections.
            preStop:
              sleep: {seconds: 10}
          readinessProbe:
            httpGet: {path: /ready, port: http}
            periodSeconds: 2
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
          volumeMounts:
            # The whole folder: a subPath mount would never see an edit of the ConfigMap.
            - {name: settings, mountPath: /etc/prefix-router, readOnly: true}
      volumes:
        - name: settings
          configMap: {name: prefix-router}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: prefix-router
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: prefix-router}
