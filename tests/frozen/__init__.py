"""What releases stored and offered, kept so that every later version is tested against it."""
