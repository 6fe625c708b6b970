"""Answers probes: from the store when it can, else in an environment on the pool."""
