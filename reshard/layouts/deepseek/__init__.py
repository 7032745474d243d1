"""The parts of the deepseek layout."""
