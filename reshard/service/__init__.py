"""What each command does: options in, report out."""
