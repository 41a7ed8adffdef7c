"""Class names beside examples: their logits are added to those of any head. docs/methods.md explains the mix."""

import math
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from fsl_fast._utils.tensors import in_float32
from fsl_fast.inference.calibration import WIDE, Prior
from fsl_fast.inference.held_out import stratified_folds
from fsl_fast.inference.scorer import max_cosine
from fsl_fast.methods import check_log_probs
from fsl_fast.methods.base import Method
from fsl_fast.methods.parts.head import Classifier, Head, one_hot, weighted_means

MAX_ROWS, FOLDS = 512, 5  # of examples that judge the names
USUAL_VARIANCE = 2.0  # of a name's logit; it counts as one degree of freedom
SIMILARITY_SCALE = 40.0  # from a cosine to a logit, between the classes that have examples and those that have none
MIN_LAG = 0.5
# Held-out examples choose among these factors on the names' weight, and on all logits.
FACTORS, SCALES = 2 ** torch.arange(-6.0, 3), 2 ** torch.arange(-2.0, 4)


class WithNames(Method):
    """`names` has a row for each class. Without `has_examples`, the support set is those rows themselves."""

    def __init__(self, method: Method, prior: Prior, names: Tensor, *, has_examples: bool) -> None:
        super().__init__(method.backbone, method.info)
        self.method, self.prior, self.names, self.has_examples = method, prior, names, has_examples
        self.backend, self.is_fused, self.copies_support = method.backend, method.is_fused, method.copies_support
        vars(self)["transductive"] = method.transductive

    def condition(self, support: Tensor, labels: Tensor, num_classes: int) -> Classifier:
        """A function and no module, so that it is fitted again on loading."""
        present, own = labels.unique(return_inverse=True)
        if not self.has_examples or len(present) < 2:
            return lambda query: (_unit(query) @ self.names.T).log_softmax(-1)
        with in_float32(support):
            factor = self._held_out_factor(support, labels, own)
            logits = self._logits(support, labels)
        return lambda query: _mixed(logits(query), factor).log_softmax(-1)

    def _logits(self, support: Tensor, labels: Tensor) -> Head:
        """Gives the examples' logits, the names', and the weight of those."""
        present, own = labels.unique(return_inverse=True)
        head = self.method.condition(support, own, len(present))
        sample = own.argsort(stable=True)[:: -(-len(own) // MAX_ROWS)]
        rows = _unit(support)
        means = weighted_means(rows, one_hot(own, len(present))[None])
        cosines = rows[0, sample] @ _unit(means[0]).T
        stranger = cosines.scatter(1, own[sample, None], -1).amax(1).mean()  # how like the nearest other class one is
        weights, biases, weight = _corrected(self.names, rows[0, sample], labels[sample])
        places = torch.full((len(self.names),), len(present), device=labels.device)
        places[present] = torch.arange(len(present), device=labels.device)
        state = {"means": means, "stranger": stranger, "places": places, "weights": weights, "biases": biases}
        logits = rows[0, sample] @ self.names[present].T
        lag = (logits.amax(1) - logits.gather(1, own[sample, None])[:, 0]).mean().clamp(min=MIN_LAG)
        return Head(partial(self._answer, head), **state, weight=weight, present=present, lag=lag)

    def _answer(self, head: Classifier, query: Tensor, **state: Tensor) -> Tensor:
        log_probs = head(query)
        if not torch.compiler.is_compiling():
            check_log_probs(self.method, log_probs, query, len(state["present"]))
        of_examples = (self.prior.centre * log_probs).clamp(min=-1e4).log_softmax(-1)
        unlike = SIMILARITY_SCALE * (state["stranger"] - max_cosine(query, state["means"]))
        of_examples = torch.cat([of_examples, unlike[..., None]], -1)[..., state["places"]]
        # However little the names weigh, one that trails the best by more than a right name usually does loses.
        logits = _unit(query) @ self.names.T
        behind = (logits[..., state["present"]].amax(-1, keepdim=True) - logits).clamp(min=0) / state["lag"]
        of_examples = of_examples - behind * (state["places"] == len(state["present"]))
        of_names = _unit(query) @ state["weights"].T + state["biases"]
        return torch.stack([of_examples, of_names, state["weight"].expand_as(of_names)])

    def _held_out_factor(self, support: Tensor, labels: Tensor, own: Tensor) -> Tensor:
        """Its mean under the posterior. With one example a class none can be held out, and it is 1."""
        folds = [fold[:MAX_ROWS] for fold in stratified_folds(own, self.method)[:FOLDS] if len(fold)]
        factors, scales = FACTORS.to(support.device), SCALES.to(support.device)
        if not folds:
            return factors.new_ones(())
        posterior = -((factors.log()[:, None] / WIDE) ** 2 + (scales.log() / (2 * self.prior.spread)) ** 2) / 2
        for fold in folds:
            kept = torch.ones_like(labels, dtype=torch.bool).index_fill(0, fold, False)
            logits = self._logits(support[:, kept], labels[kept])(support[:, fold])[:, 0][..., labels.unique()]
            for number, factor in enumerate(factors):
                log_probs = (scales[:, None, None] * _mixed(logits, factor)).log_softmax(-1)
                posterior[number] += log_probs[:, torch.arange(len(fold)), own[fold]].sum(1)
        return (posterior.logsumexp(1).softmax(0) @ factors.log()).exp()


def _corrected(names: Tensor, rows: Tensor, labels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The names as a linear layer, less the errors that they make on the examples; and the weight that they deserve.

    The names have not seen the examples, so even one a class shows how far a right name stands out from the wrong.
    """
    targets, present = one_hot(labels, len(names)), labels.unique()
    logits = rows @ names.T
    seen, wanted = (
        x - x.mean(0) - x.mean(1, keepdim=True) + x.mean() for x in (logits[:, present], targets[:, present])
    )
    gap = ((seen * wanted).sum() / wanted.square().sum().clamp(min=1e-6)).clamp(min=0)
    freedom = max((len(rows) - 1) * (len(present) - 1), 1)
    variance = ((seen - gap * wanted).square().sum() + USUAL_VARIANCE) / freedom
    clarity = gap**2 / variance  # d′, squared
    # Ridge regression finds the errors. The better the names are, the less it may change them.
    errors = logits - gap * targets
    errors, centred = errors - errors.mean(1, keepdim=True), rows - rows.mean(0)
    scaled = centred / centred.square().sum(1).mean().clamp(min=1e-9)
    penalty, intercept = 0.1 * (1 + clarity**2), 0.2
    gram = centred @ scaled.T + intercept + penalty * torch.eye(len(rows), device=rows.device)
    solution = torch.linalg.solve(gram, errors)
    change = solution.T @ scaled
    biases = change @ rows.mean(0) - intercept * solution.sum(0)
    return names - change, biases, (gap / variance * clarity / 2).clamp(min=math.exp(-5))


def _mixed(logits: Tensor, factor: Tensor) -> Tensor:
    """Names that outweigh the examples keep their own scale."""
    of_examples, of_names, weight = logits.unbind()
    return (of_examples + factor * weight * of_names) / (factor * weight).clamp(min=1)


def _unit(rows: Tensor) -> Tensor:
    return functional.normalize(rows, dim=-1)
