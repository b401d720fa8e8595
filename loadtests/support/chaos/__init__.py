"""The cluster, fault injection, traffic and invariants of `python -m loadtests.chaos`."""
