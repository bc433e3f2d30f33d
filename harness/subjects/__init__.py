"""From a name, a file or a module to a trained and diagnosed model, ready to attack."""
