"""Answers probes: from the store when it can, else by running them in the pool."""
