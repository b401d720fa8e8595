"""The replicas, routers and traffic of the benchmarks that measure router CPU and memory."""
