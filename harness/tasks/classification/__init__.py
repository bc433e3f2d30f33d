"""Classification: each image has one class, which is its only unit."""
