"""What the layouts of training frameworks share: their settings, names and optimizer state."""
