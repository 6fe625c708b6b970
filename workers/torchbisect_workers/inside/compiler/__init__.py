"""Changes what `torch.compile` does in one run, and notes what it did. It runs beside torch."""
