"""What the two GPT-J layouts are made of."""
