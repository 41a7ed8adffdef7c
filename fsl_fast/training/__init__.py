"""Training: its arguments and plan, the step, the loop, the recipes and the run folder."""
