"""`reproduce`: each paper's protocol, claims and pictures."""
