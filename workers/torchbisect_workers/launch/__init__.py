"""Runs one probe on this node, in an environment that is ready."""
