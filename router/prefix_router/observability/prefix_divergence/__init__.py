"""Detects prefix divergence: prompts that differ early, and so miss the cache, but match afterwards."""
