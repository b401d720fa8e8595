"""Helpers for the load tests and the test suite."""
