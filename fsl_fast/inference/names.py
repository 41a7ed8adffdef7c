"""Class names beside examples: their logits are added to those of any head. docs/methods.md explains the mix."""

import math
from functools import partial
from typing import Protocol, runtime_checkable

import torch
from torch import Tensor
from torch.nn import functional

from fsl_fast._utils.tensors import in_float32
from fsl_fast.inference.calibration import WIDE, Prior
from fsl_fast.inference.held_out import stratified_folds
from fsl_fast.inference.scorer import max_cosine
from fsl_fast.inference.support import condition_by_group
from fsl_fast.methods.base import Method, check_log_probs
from fsl_fast.methods.parts.head import Classifier, Head, one_hot, weighted_means
from fsl_fast.store.feature_set import spread_indices

MAX_ROWS = 512  # of examples that judge the names
FOLDS = 5
USUAL_VARIANCE = 2.0  # of a name's logit; it counts as one degree of freedom
SIMILARITY_SCALE = 40.0  # from a cosine to a logit, between the classes that have examples and those that have none
MIN_LAG = 0.5
# Held-out examples choose among these factors on the names' weight, and among these on all logits.
FACTORS = 2 ** torch.arange(-6.0, 3)
SCALES = 2 ** torch.arange(-2.0, 4)


@runtime_checkable
class TakesNames(Protocol):
    """A method whose paper has its own way to join names and examples."""

    def condition_with_names(self, support: Tensor, labels: Tensor, names: Tensor) -> Classifier: ...


class WithNames(Method):
    """A method together with `names`, which has a row for each class.

    Without `has_examples`, the support set is those rows themselves.
    """

    def __init__(self, method: Method, prior: Prior, names: Tensor, *, has_examples: bool) -> None:
        super().__init__(method.backbone, method.info)
        self.method = method
        self.prior = prior
        self.names = names
        self.has_examples = has_examples
        self.backend = method.backend
        self.is_fused = method.is_fused
        self.copies_support = method.copies_support
        vars(self)["transductive"] = method.transductive

    def condition(self, support: Tensor, labels: Tensor, num_classes: int) -> Classifier:
        return self.condition_with_groups(support, labels, num_classes, None)

    def condition_with_groups(
        self, support: Tensor, labels: Tensor, num_classes: int, groups: Tensor | None
    ) -> Classifier:
        # The head is a function and no module, so that it is fitted again on loading.
        present, renumbered = labels.unique(return_inverse=True)
        if not self.has_examples or len(present) < 2:
            return lambda query: (_unit(query) @ self.names.T).log_softmax(-1)
        if isinstance(self.method, TakesNames) and len(present) == num_classes:
            head = self.method.condition_with_names(support, labels, self.names)

            def answer(query: Tensor) -> Tensor:
                log_probs = head(query)
                check_log_probs(self.method, log_probs, query, num_classes)
                return log_probs

            return answer
        with in_float32(support):
            factor = self._held_out_factor(support, labels, renumbered, groups)
            logits = self._fit_logits(support, labels, groups)
        return lambda query: _mixed(logits(query), factor).log_softmax(-1)

    def _fit_logits(self, support: Tensor, labels: Tensor, groups: Tensor | None) -> Head:
        """Return a head that gives the examples' logits, the names' logits, and the weight of the second."""
        present, renumbered = labels.unique(return_inverse=True)
        head = condition_by_group(self.method, support, renumbered, len(present), groups)
        sample = renumbered.argsort(stable=True)[:: math.ceil(len(renumbered) / MAX_ROWS)]
        rows = _unit(support)
        sample_rows, sample_labels = rows[0, sample], renumbered[sample, None]
        means = weighted_means(rows, one_hot(renumbered, len(present))[None])
        # How like the nearest other class an example is, and how far its own name trails the best.
        other_cosine = (sample_rows @ _unit(means[0]).T).scatter(1, sample_labels, -1).amax(1).mean()
        logits = sample_rows @ self.names[present].T
        lag = (logits.amax(1) - logits.gather(1, sample_labels)[:, 0]).mean().clamp(min=MIN_LAG)
        weights, biases, names_weight = _corrected(self.names, sample_rows, labels[sample])
        # Each class's column among the examples' logits. Those with no example share a last one.
        columns = torch.full((len(self.names),), len(present), device=labels.device)
        columns[present] = torch.arange(len(present), device=labels.device)
        return Head(
            partial(self._answer, head),
            means=means,
            other_cosine=other_cosine,
            columns=columns,
            weights=weights,
            biases=biases,
            names_weight=names_weight,
            present=present,
            lag=lag,
        )

    def _answer(self, head: Classifier, query: Tensor, **state: Tensor) -> Tensor:
        present, columns = state["present"], state["columns"]
        log_probs = head(query)
        check_log_probs(self.method, log_probs, query, len(present))
        of_examples = (self.prior.centre * log_probs).clamp(min=-1e4).log_softmax(-1)
        unlike = SIMILARITY_SCALE * (state["other_cosine"] - max_cosine(query, state["means"]))
        of_examples = torch.cat([of_examples, unlike[..., None]], -1)[..., columns]
        # However little the names weigh, one that trails the best by more than a right name usually does loses.
        logits = _unit(query) @ self.names.T
        behind = (logits[..., present].amax(-1, keepdim=True) - logits).clamp(min=0) / state["lag"]
        of_examples = of_examples - behind * (columns == len(present))
        of_names = _unit(query) @ state["weights"].T + state["biases"]
        return torch.stack([of_examples, of_names, state["names_weight"].expand_as(of_names)])

    def _held_out_factor(self, support: Tensor, labels: Tensor, renumbered: Tensor, groups: Tensor | None) -> Tensor:
        """Return the posterior mean of the factor on the names' weight. With one example or group a class, it is 1."""
        folds = [fold for fold in stratified_folds(renumbered, self.method, groups)[:FOLDS] if len(fold)]
        factors, scales = FACTORS.to(support.device), SCALES.to(support.device)
        if not folds:
            return factors.new_ones(())
        posterior = -((factors.log()[:, None] / WIDE) ** 2 + (scales.log() / (2 * self.prior.spread)) ** 2) / 2
        for whole_fold in folds:
            if groups is None:
                fold = whole_fold[:MAX_ROWS]
                is_kept = torch.ones_like(labels, dtype=torch.bool).index_fill(0, fold, False)
                head = self._fit_logits(support[:, is_kept], labels[is_kept], None)
            else:
                fold = whole_fold[spread_indices(len(whole_fold), MAX_ROWS)]
                is_kept = ~torch.isin(groups, groups[fold])
                head = self._fit_logits(support[:, is_kept], labels[is_kept], groups[is_kept])
            logits = head(support[:, fold])[:, 0][..., labels.unique()]
            for number, factor in enumerate(factors):
                log_probs = (scales[:, None, None] * _mixed(logits, factor)).log_softmax(-1)
                posterior[number] += log_probs[:, torch.arange(len(fold)), renumbered[fold]].sum(1)
        return (posterior.logsumexp(1).softmax(0) @ factors.log()).exp()


def _corrected(names: Tensor, rows: Tensor, labels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the names as a linear layer, less the errors that they make on the examples, and the weight they deserve.

    The names have not seen the examples, so even one a class shows how far a right name stands out from the wrong.
    """
    targets, present = one_hot(labels, len(names)), labels.unique()
    logits = rows @ names.T
    seen, wanted = _double_centred(logits[:, present]), _double_centred(targets[:, present])
    gap = ((seen * wanted).sum() / wanted.square().sum().clamp(min=1e-6)).clamp(min=0)
    freedom = max((len(rows) - 1) * (len(present) - 1), 1)
    variance = ((seen - gap * wanted).square().sum() + USUAL_VARIANCE) / freedom
    clarity = gap**2 / variance  # d′, squared

    # Ridge regression finds the errors. The better the names are, the less it may change them.
    errors = logits - gap * targets
    errors = errors - errors.mean(1, keepdim=True)
    centred = rows - rows.mean(0)
    scaled = centred / centred.square().sum(1).mean().clamp(min=1e-9)
    penalty = 0.1 * (1 + clarity**2)
    intercept = 0.2
    gram = centred @ scaled.T + intercept + penalty * torch.eye(len(rows), device=rows.device)
    solution = torch.linalg.solve(gram, errors)
    change = solution.T @ scaled
    biases = change @ rows.mean(0) - intercept * solution.sum(0)
    return names - change, biases, (gap / variance * clarity / 2).clamp(min=math.exp(-5))


def _double_centred(matrix: Tensor) -> Tensor:
    return matrix - matrix.mean(0) - matrix.mean(1, keepdim=True) + matrix.mean()


def _mixed(logits: Tensor, factor: Tensor) -> Tensor:
    """Add the names' logits to the examples'. Names that outweigh the examples keep their own scale."""
    of_examples, of_names, weight = logits.unbind()
    return (of_examples + factor * weight * of_names) / (factor * weight).clamp(min=1)


def _unit(rows: Tensor) -> Tensor:
    return functional.normalize(rows, dim=-1)
