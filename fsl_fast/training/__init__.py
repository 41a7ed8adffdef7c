"""The step, the loop, recipes and run folders."""
