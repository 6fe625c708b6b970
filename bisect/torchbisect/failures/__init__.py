"""What logs and outcomes say: signatures, metrics and triage."""
