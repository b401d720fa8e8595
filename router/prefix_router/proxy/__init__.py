"""The client side and the replica side of a request."""
