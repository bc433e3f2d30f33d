"""Object detection: each true object is a unit."""
