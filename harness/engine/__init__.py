"""Running a plan: work items, the judge, stored work and the cluster."""
