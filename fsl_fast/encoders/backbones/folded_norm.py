"""A convolution and its training-mode batch norm as one convolution.

The convolution is linear in its patches, so its output's mean and variance follow from theirs. With one input channel a
patch has 9 values where the output has 64, and batch norm's passes over a network's largest tensor are saved.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


def gains_from_folding(images: Tensor, convolution: nn.Module, norm: nn.Module) -> bool:
    """Return whether `convolve_and_normalise` can stand in for these layers, and is faster.

    The gain was measured on CPUs only. Layers that the user has frozen, changed or hooked run as themselves.
    """
    if not (images.is_cpu and images.ndim == 4 and images.shape[1] == 1 and images.numel() > 1):
        return False
    if type(convolution) is not nn.Conv2d or type(norm) is not nn.BatchNorm2d:
        return False
    geometry = (convolution.kernel_size, convolution.stride, convolution.padding, convolution.dilation)
    return (
        norm.training
        and norm.affine
        and norm.track_running_stats
        and norm.momentum is not None
        and geometry == ((3, 3), (1, 1), (1, 1), (1, 1))
        and convolution.padding_mode == "zeros"
        and convolution.bias is None
        and convolution.weight.dtype.itemsize >= 4
        and not _has_hooks(convolution)
        and not _has_hooks(norm)
    )


def _has_hooks(layer: nn.Module) -> bool:
    return any(getattr(layer, hooks) for hooks in HOOKS)


def convolve_and_normalise(images: Tensor, convolution: nn.Conv2d, norm: nn.BatchNorm2d) -> Tensor:
    """Return `norm(convolution(images))` for one channel and 3 × 3 filters with no bias, with the same gradients."""
    assert norm.momentum is not None and norm.num_batches_tracked is not None
    assert norm.running_mean is not None and norm.running_var is not None
    filters = convolution.weight.flatten(1)
    with torch.autocast(images.device.type, enabled=False):
        padded = functional.pad(images[:, 0].to(filters.dtype), (1, 1, 1, 1))
        shifted = padded.unfold(1, images.shape[2], 1).unfold(2, images.shape[3], 1)  # [N, 3, 3, height, width]
        patches = shifted.movedim(0, 2).reshape(9, -1)
        count = patches.shape[1]
        patch_mean = patches.mean(1)
        patches = patches - patch_mean[:, None]
        covariance = patches @ patches.T / count
        mean = filters @ patch_mean
        variance = (filters @ covariance * filters).sum(1).clamp(min=0)
        gain = norm.weight * (variance + norm.eps).rsqrt()
    with torch.no_grad():
        norm.running_mean.lerp_(mean, norm.momentum)
        norm.running_var.lerp_(variance * (count / (count - 1)), norm.momentum)
        norm.num_batches_tracked.add_(1)
    weight = (convolution.weight * gain[:, None, None, None]).to(memory_format=torch.channels_last)
    return functional.conv2d(images, weight, norm.bias - mean * gain, padding=1)
