"""The types that every layer shares. They do no I/O."""
