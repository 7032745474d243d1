"""Listing, pinned ranged reads and staged uploads on local disk, S3, GCS and any fsspec URL."""
