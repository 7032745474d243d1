"""What the two TensorRT-LLM layouts are made of."""
