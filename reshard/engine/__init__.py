"""Running a plan: workers, executors, the journal and the commit."""
