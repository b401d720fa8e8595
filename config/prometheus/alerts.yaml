# Alert rules. List this file under `rule_files` in prometheus.yml, and scrape the admin port as the job
# prefix-router.
groups:
  - name: prefix-router
    rules:
      - alert: PrefixRouterUnreachable
        expr: up{job="prefix-router"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "The router at {{ $labels.instance }} does not answer."
      - alert: PrefixRouterNoReplica
        # A router whose DNS name has no addresses has no series for any replica.
        expr: >-
          sum by (instance) (prefix_router_workers)
          unless sum by (instance) (prefix_router_replica_up * (1 - prefix_router_replica_draining)) > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has no replica that is up and not draining."
      - alert: PrefixRouterErrors
        expr: >-
          sum(rate(prefix_router_errors_total[5m])) / sum(rate(prefix_router_requests_total[5m])) > 0.02
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests fail."
      - alert: PrefixRouterReplicaDown
        expr: max by (replica) (prefix_router_replica_up + prefix_router_replica_draining) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Replica {{ $labels.replica }} is out of use, and is not being drained."
      - alert: PrefixRouterFleetFull
        expr: >-
          1 - sum(rate(prefix_router_held_seconds_bucket{le="2.5"}[10m]))
          / sum(rate(prefix_router_held_seconds_count[10m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests wait over 2.5 s for room. Add replicas."
      - alert: PrefixRouterCacheTooSmall
        expr: >-
          sum(rate(prefix_router_uncached_tokens_total{cause="evicted"}[15m]))
          / sum(rate(prefix_router_prompt_tokens_total[15m])) > 0.2
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Eviction costs {{ $value | humanizePercentage }} of prompt tokens. Add cache or replicas."
      - alert: PrefixRouterRedisDown
        expr: prefix_router_redis_up == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot use Redis, and routes on what it alone knows."
      - alert: PrefixRouterFinding
        expr: max by (kind) (prefix_router_findings{kind!~"redis|replica_out"}) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "There is a {{ $labels.kind }} finding. `prefix-router status` says what to do."
