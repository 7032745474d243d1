"""The parts of the megatron layout: its names, its settings, and its two kinds of files."""
