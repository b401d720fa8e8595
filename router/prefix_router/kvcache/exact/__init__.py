"""The index that KV events give. `block_table` runs in the subscriber process, and `index` in the worker.

A run is a chain of engine blocks that one request stored. Runs form a tree, and a depth is a count of blocks
from its root. The GPU evicts a prefix's tail before its head, so a block there implies its ancestors. A lower
tier may evict the head first.
"""
