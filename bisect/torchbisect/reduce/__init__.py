"""Cuts a program down to one small script. Nothing here runs one: see `investigate/reduction`."""
