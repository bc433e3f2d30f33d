"""What attacks and models are written with."""
