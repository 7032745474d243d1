"""How a model is named, fused, spread over ranks and put into files."""
