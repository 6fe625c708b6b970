"""How long torchbisect makes its users wait, beside the tools that they would use without it."""
