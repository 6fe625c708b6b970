"""A stand-in for your training code."""
