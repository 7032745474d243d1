"""The layouts. Each module here that has a `LAYOUT` is found by the registry."""
