"""Figures, tables and pages, made from analysis tables alone."""
