"""Stand-ins for torch, its indexes and a user's machine."""
