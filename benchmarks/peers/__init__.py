"""The scripts that people run today, as baselines."""
