"""`FewShotClassifier` as scikit-learn knows it."""

from typing import Any, ClassVar

from sklearn.base import BaseEstimator, ClassifierMixin

from fsl_fast.classifier.base import BaseFewShotClassifier


class FewShotClassifier(BaseFewShotClassifier, ClassifierMixin, BaseEstimator):
    """Classifies images or embeddings from a few labelled examples. Its parameters match `fslfast fit`'s flags.

    Examples are a sequence of image paths, PIL images or image arrays; a 2-d array of embeddings; or, with no labels,
    the path of a folder, a zip, a table or stored embeddings.

    Parameters
    ----------
    backbone : str or nn.Module, default="hf:facebook/dinov2-small"
        The encoder's network.
    model : path or Method, optional
        A run folder, or what `train` returns, in place of `backbone`.
    method : str or class, optional
        A method's name, or a subclass of `Method`. The default is a run's own, or else "lda" or "whitened".
    metric, k, prototypes : optional
        Short forms of `method_options`.
    method_options : dict, optional
        The method's options, such as `{"k": 5}`.
    multi_label : bool, optional
        Whether a photo may have several labels, or none. By default the labels tell, and a table that leaves it in
        doubt is refused. A string in `y` is one class unless this is true.
    unknown : float, optional
        Answer None for a photo that is far from every class, and turn away at most this share of known photos. It may
        be changed after `fit`.
    pass_bad : float, optional
        For an inspector with known bad parts, the share of such parts that may pass.
    anomaly_threshold : float, optional
        For an inspector, the anomaly score above which a part fails. Give at most one of this, `pass_bad` and
        `unknown`. Each may be changed after `fit`.
    trust_good : bool, default=False
        Whether to take each good photo for a different good part. Otherwise the few that are unlike the rest are left
        out, and several shots of one part count once.
    pixel_size : float or str, optional
        The side of a pixel, such as "0.05mm", for the areas of regions. It may be changed after `fit`.
    image_size : int, optional
        The side in pixels that the encoder sees.
    pad : bool, default=False
        Whether to pad a long image to a square, which keeps its proportions. By default it is stretched to one.
    crop : bool, default=False
        Whether to take only the middle of each image, as the encoder's own preprocessing does.
    finetune : bool, default=False
        Whether to train a copy of the encoder on the support set.
    finetune_steps, finetune_lr : optional
        The steps and the learning rate of that training.
    skip_broken : bool, default=False
        Whether to warn of an image that cannot be read, and go on without it.
    value_range : pair of numbers, optional
        The values that are black and white, in images of over 8 bits.
    bands : sequence of int, optional
        Up to three of an image's bands or pages, counted from 1.
    path_column, label_column : str or int, optional
        The columns of a table, by their headings or their numbers.
    encoding : str, optional
        The encoding of a table that is not in UTF-8.
    seed : int, default=0
        It decides every random choice.
    device : str or torch.device, default="auto"
        "cpu", "cuda" or "cuda:N".
    backend : str, default="auto"
        The operations' backend, which is "triton" on a GPU and "native" on a CPU.
    precision : {"auto", "float32", "bfloat16", "int8"}, default="auto"
        The encoder's precision. "auto" is the fastest that keeps its accuracy.
    progress : function, optional
        It is called as `progress(what, done, total)` during long work.

    Attributes
    ----------
    classes_ : ndarray
        The sorted labels.
    scale_ : float
        The factor on the method's log-probabilities.
    threshold_ : float
        The value of `score_samples` below which a query is turned away.
    thresholds_ : ndarray
        With several labels a photo, the probability from which each is given.
    ids_ : ndarray
        An id for each support example.
    groups_ : ndarray
        The group of each support example.
    n_features_in_ : int
        The width of an embedding.

    Examples
    --------
    >>> classifier = FewShotClassifier().fit("support")
    >>> classifier.predict(["new/1.jpg", "new/3.jpg"])
    array(['crazing', 'scratches'], dtype='<U9')
    """

    # With metadata routing, the groups that a splitter gets reach `fit` too, with no `set_fit_request`.
    __metadata_request__fit: ClassVar[dict[str, bool]] = {"groups": True}

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags
