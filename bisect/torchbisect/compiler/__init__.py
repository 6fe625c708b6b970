"""What `torch.compile` did in a run, and what to try without. It runs nothing."""
