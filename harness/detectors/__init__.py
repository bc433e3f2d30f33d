"""Detectors that any model can be given, with `--detectors`."""
