"""The workload plans, replicas, client and report of the goodput benchmarks."""
