"""The built-in families. Each module here lists its own in `FAMILIES`."""
