"""One rank of a checkpoint, as a state dict."""
