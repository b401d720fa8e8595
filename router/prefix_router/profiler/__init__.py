"""`measure`: benchmarks prefix caching on one real replica, and fits the engine model to it."""
