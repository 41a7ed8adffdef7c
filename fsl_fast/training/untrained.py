"""What a training has to beat: plain prototypes on the encoder that it starts from."""

import warnings

from torch import nn

from fsl_fast._utils.process_group import ProcessGroup
from fsl_fast.datasets.evaluation_sampler import EvaluationSampler
from fsl_fast.encoders.network import Network, embed_images
from fsl_fast.inference.episodes import EmbeddedEpisodes
from fsl_fast.methods import method_class
from fsl_fast.methods.base import Info, Method
from fsl_fast.store.features import Features

MARGIN = 0.005  # a smaller loss of accuracy is within the noise of the episodes


def untrained_accuracy(model: Method, sampler: EvaluationSampler, count: int, group: ProcessGroup) -> float | None:
    """Return the accuracy of prototypes on the model's encoder alone. A zero-shot model has no examples for them."""
    if model.zero_shot:
        return None
    rows = embed_images(Network(model.backbone), sampler.data.images, group=group).flatten(1)
    prototypes = method_class("proto")(nn.Identity(), Info(rows.shape[1], 0), normalise=True)
    prototypes.backend = model.backend
    episodes = EmbeddedEpisodes.of_features(prototypes.to(rows.device), sampler, Features(rows))
    return episodes.accuracies(count, group).mean().item()


def warn_if_below_untrained(trained: float | None, untrained: float | None, lr: float) -> None:
    if trained is not None and untrained is not None and trained < untrained - MARGIN:
        warnings.warn(
            f"The training ends below the untrained encoder: {trained:.1%} on the validation classes, where plain "
            f"prototypes had {untrained:.1%} before it. Use the encoder as it is; or try more classes, a lower --lr "
            f"than {lr:g}, or new layers that start as the identity.",
            stacklevel=5,
        )
