"""A faster copy of a model, on which attacks search. The model itself judges what they propose."""
