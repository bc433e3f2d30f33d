"""Findings: what could make a result mislead, each saying what was seen and what to do."""
