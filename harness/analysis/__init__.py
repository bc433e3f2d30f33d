"""From records to tables, intervals and findings. Nothing here needs torch."""
