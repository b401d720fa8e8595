"""A prefix-aware load balancer for vLLM replicas."""
