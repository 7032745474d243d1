"""Output files to tasks, from headers alone."""
