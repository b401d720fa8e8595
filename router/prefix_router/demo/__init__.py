"""`demo`: compares round robin with prefix routing, using the real router and mock replicas."""
