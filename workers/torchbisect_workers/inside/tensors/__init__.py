"""Records fingerprints of an unchanged job's tensors. `../tensor_hook.py` starts it."""
