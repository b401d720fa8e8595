"""A discrete-event simulator: the vLLM engine model, workloads, scoring and reports."""
