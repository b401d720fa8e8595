"""The APIs that the router serves: routes, request parsing, block hashing, response scanning. No I/O."""
