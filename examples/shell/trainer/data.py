"""Writes the training data."""

import numpy as np

PATH = "data.npy"

if __name__ == "__main__":
    np.save(PATH, np.random.default_rng(0).standard_normal((2, 8, 16), dtype=np.float32))
