"""The version, as a constant, since a copy that Ray ships to a cluster has no package metadata."""

__version__ = "0.1.0"
