"""`--resize`: other numbers of heads, layers, MLP channels or tokens."""
