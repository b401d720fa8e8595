"""The checks that `prefix-router check` runs."""
