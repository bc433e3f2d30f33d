"""`reproduce`: each paper's protocol, published figures, claims and pictures."""
