"""The known-answer model as a function that gives only labels, as run-4 used it."""

import harness


def labels(images):
    return (images.mean((1, 2, 3)) > 0.5).astype(int)


harness.register_model("shut", lambda dataset: labels)
