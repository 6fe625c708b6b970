"""Runs probes as Ray tasks. Ray's driver is a process of its own; only it imports Ray."""
