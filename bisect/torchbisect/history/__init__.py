"""What the stored `bisect run`s say of each cell over time. No I/O."""
