"""Bounds on all that a network can compute near an image. The certifiers are written with them."""
