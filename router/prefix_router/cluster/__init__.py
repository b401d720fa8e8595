"""Discovers and probes the replicas, and is the only writer of their state."""
