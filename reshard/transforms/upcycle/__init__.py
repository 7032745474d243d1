"""Dense models to a mixture of experts."""
