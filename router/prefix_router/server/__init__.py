"""The composition root: workers, their supervisor, the admin port and TLS."""
