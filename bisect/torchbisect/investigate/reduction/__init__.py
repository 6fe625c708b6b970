"""Runs the scripts that `reduce/` proposes, and keeps those that show the finding."""
