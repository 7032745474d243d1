"""Model architectures, as tables of slots with named axes."""
