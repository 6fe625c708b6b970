"""Routing support tickets to queues with low-rank adapters."""
