"""The `moe` command."""
