"""Scripts that a build's own Python runs: standard library and that torch only, Python 3.9 on."""
