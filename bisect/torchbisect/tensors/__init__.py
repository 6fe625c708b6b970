"""Reads the fingerprints that the workers' `inside/tensors/` wrote, and compares two runs'."""
