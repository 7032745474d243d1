"""The parts of the meta layout: its names and its params.json."""
