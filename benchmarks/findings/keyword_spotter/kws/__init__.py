"""Keyword spotting with a vector-quantised bottleneck."""
