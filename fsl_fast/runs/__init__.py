"""A run folder: its configuration, and how it is written and read."""
