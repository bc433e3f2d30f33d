"""Multi-label classification: each label of an image is a unit, and is present or absent."""
