"""One training loop for every trainable adapter, and the weights cache."""
