"""The run folder: per-image records, and the manifest that lists them. No torch here."""
