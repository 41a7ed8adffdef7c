"""The step, the loop and the recipes."""
