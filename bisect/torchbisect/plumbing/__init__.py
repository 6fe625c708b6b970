"""What any program needs, with nothing about torch in it."""
