"""LoRA adapters as peft saves them: their settings, their tensors, and merging them into a base model."""
