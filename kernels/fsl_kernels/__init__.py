"""Query × support operations on tensors. `fsl_kernels.ops` is the interface; the rest is internal."""
