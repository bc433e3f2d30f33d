"""Settings, the plan of work items, the runner and the record store."""
