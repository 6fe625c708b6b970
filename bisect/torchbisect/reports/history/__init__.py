"""`bisect history`, in each of its formats."""
