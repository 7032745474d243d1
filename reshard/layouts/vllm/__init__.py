"""The parts of the vllm layout: its keys and its dtypes."""
