"""The built-in threat models, one to a file."""
