"""What the layouts of training frameworks share: their folders, settings, names and optimizer state."""
