"""Contracts shared by the engine, the models and the attacks."""
