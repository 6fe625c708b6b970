"""Searches for failures and metrics. `flow` is the way in, and `levels` narrows what they find."""
