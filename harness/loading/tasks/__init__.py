"""Choosing the task of a run, and making ready a model that has several units in an image."""
