"""Shares placements, stored responses and load with other routers through Redis."""
