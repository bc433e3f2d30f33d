"""Semantic segmentation: each labelled pixel is a unit."""
