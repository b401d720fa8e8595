"""Estimates the contents and capacity of each replica's prefix cache. No I/O."""
