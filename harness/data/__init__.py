"""Named data sets and users' files, as lazily read batches."""
