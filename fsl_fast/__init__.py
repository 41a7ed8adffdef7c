"""Few-shot image classification on fused kernels."""

from fsl_fast.data.episodes import EpisodeSampler
from fsl_fast.evaluation import evaluate
from fsl_fast.methods.base import Method
from fsl_fast.training.loop import train
from fsl_fast.training.runs import load_run
from fsl_kernels import ops

__all__ = ["EpisodeSampler", "Method", "evaluate", "load_run", "ops", "train"]
