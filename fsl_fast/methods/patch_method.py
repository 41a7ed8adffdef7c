"""What the methods that compare patches share."""

from collections.abc import Callable
from typing import Any, ClassVar

from torch import Tensor, nn

from fsl_fast._utils.errors import InputError
from fsl_fast.datasets.episodes import Episodes
from fsl_fast.methods.base import Info, Method, check_log_probs
from fsl_fast.methods.feature_head import TRAINING_SCALE
from fsl_fast.methods.scores import Scores
from fsl_fast.store.features import Features, Role
from fsl_kernels import ops


class PatchMethod(Method):
    """A method that sees whole photos, patch by patch.

    Subclass it and define `condition`. The method then classifies, finds anomalies among good examples, draws heat
    maps, saves and exports like the built-in `patches`. Training one trains its encoder, as that of a Prototypical
    Network with cosines.

    Parameters
    ----------
    backbone : nn.Module
        A vision transformer or a convolutional network.
    info : Info
        The embedding's width, and what is known of the training data.
    **options
        The method's own options, which must be JSON values.

    Examples
    --------
    >>> class MeanPatch(PatchMethod):
    ...     def condition(self, support, labels, num_classes):
    ...         photos = torch.stack([photo.rows.float().mean(0) for photo in support.patches]).to(labels.device)
    ...         means = ops.prototypes(photos, labels, num_classes, backend=self.backend)
    ...         return lambda query: Scores((query.patch_grids.float().mean((1, 2)) @ means.T).log_softmax(1))
    >>> FewShotClassifier(method=MeanPatch).fit("support").predict("new")
    """

    takes_patches: ClassVar[bool] = True
    is_slow: ClassVar[bool] = True
    test_episodes: ClassVar[int] = 100
    takes_layers = True

    def __init__(self, backbone: nn.Module, info: Info, **options: Any) -> None:
        super().__init__(backbone, info, **options)
        if self.transductive:
            raise InputError("A method of patches cannot be transductive, since its queries come a few at a time.")

    def condition(  # type: ignore[override]
        self, support: Features, labels: Tensor, num_classes: int
    ) -> Callable[[Features], Scores]:
        """Fit a head to one support set.

        Parameters
        ----------
        support : Features
            Of S photos. Each of its `patches` has a photo's `rows`, of shape `[P, D]`, which may lie on the CPU.
        labels : Tensor of shape [S]
            From 0 to `num_classes` − 1, on the device.
        num_classes : int
            The number of classes, which is 1 for good examples alone.

        Returns
        -------
        head : function or nn.Module
            It maps the `Features` of N queries to their `Scores`. Their `patch_grids` are `[N, height, width, D]`.

        Examples
        --------
        >>> scores = model.condition(support, labels, 3)(query)
        """
        raise NotImplementedError(f"{type(self).__name__} must define condition(support, labels, num_classes).")

    def classify(self, episodes: Episodes) -> Tensor:
        support, query = self.embed_episodes(episodes)
        return ops.proto_log_probs(
            query, support, episodes.labels, episodes.way, metric="cosine", scale=TRAINING_SCALE, backend=self.backend
        )

    @classmethod
    def takes_plain_features(cls) -> bool:
        return False

    @classmethod
    def check_use(cls, *, with_names: bool = False, with_fine_tuning: bool = False) -> None:
        if with_names or with_fine_tuning:
            flag = "--classes" if with_names else "--finetune"
            raise InputError(f"Patches are matched with example photos as they are. Leave out {flag}.")

    @classmethod
    def options_from_run(cls, run: Method) -> dict[str, Any]:
        return {}  # patches come from the backbone alone

    def select_features(self, features: Features, role: Role) -> Features:
        if features.patches is None:
            raise InputError("Patches are taken from images, and stored embeddings have none.")
        return features

    def head_input(self, features: Features, episodes: int = 1) -> Features:
        assert episodes == 1, "a slow method gets one episode at a time"
        return features

    def apply_head(self, head: Callable[[Any], Any], query: Features, num_classes: int, episodes: int = 1) -> Scores:
        scores = head(query)
        if not isinstance(scores, Scores):
            raise InputError(f"The head of {type(self).__name__} must give Scores, not a {type(scores).__name__}.")
        check_log_probs(self, scores.log_probs[None], query.embedding[None], num_classes)
        return scores
