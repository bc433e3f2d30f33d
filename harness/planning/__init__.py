"""From settings and ready models to an immutable plan."""
