"""Transductive fine-tuning (Dhillon et al., 2020), of the prototypes: it makes the queries' answers surer."""

from torch import Tensor, nn

from fsl_fast._utils.errors import check_choice
from fsl_fast.methods.base import Info
from fsl_fast.methods.tim import TIM


class TransductiveFinetune(TIM):
    """Tune the prototypes so that they fit the support set and the queries' answers are sure.

    The loss is TIM's without the term that evens out the classes. The encoder is not tuned.

    Parameters
    ----------
    steps : int, default=25
        The number of Adam's steps on each episode.
    lr : float, default=0.001
        The learning rate of those steps.
    scale : float, default=10.0
        The factor on the scores before the softmax.
    metric : {"cosine", "euclidean"}, default="cosine"
        How a row is compared with a prototype.
    centre : bool, default=True
        Whether to centre the rows on the episode's mean, as `TIM` describes.
    """

    def __init__(
        self,
        backbone: nn.Module,
        info: Info,
        steps: int = 25,
        lr: float = 1e-3,
        scale: float = 10.0,
        metric: str = "cosine",
        centre: bool = True,
    ) -> None:
        super().__init__(
            backbone, info, steps=steps, lr=lr, scale=scale, marginal_weight=0.0, conditional_weight=1.0, centre=centre
        )
        check_choice("metric", metric, ("cosine", "euclidean"))
        self.metric = metric

    def class_log_probs(self, rows: Tensor, prototypes: Tensor) -> Tensor:
        if self.metric == "cosine":
            return super().class_log_probs(rows, prototypes)
        # The rows have length 1.
        squared_distances = 1 + prototypes.square().sum(-1, keepdim=True) - 2 * (prototypes @ rows.mT)
        distances = squared_distances.clamp(min=1e-12).sqrt()
        return (-self.scale * distances).log_softmax(1)
