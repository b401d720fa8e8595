"""Subscribes to the replicas' KV events, and gives each replica that has them an exact cache index."""
