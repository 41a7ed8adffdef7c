"""A small network that corrects the patches' answers pixel by pixel, from colour and texture."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from fsl_fast.methods.parts.edges import FILTER_COLOURS, NUM_FILTERS

HIDDEN = 32
STEPS = 150
BATCH = 1024
LEARNING_RATE = 0.03
PENALTY = 0.03  # the penalty on the square of a correction
BALANCE = 0.4  # a class's pixels are drawn in proportion to their number to the power of 1 minus this
FLOOR = 0.02  # of a patch's probability, below which the pixels can still overrule it
SHARPNESS = 2.0  # the factor on the logarithms of those probabilities, before any training
LIMIT = 4.0  # of a correction, so that a colour that it has never met cannot overrule patches that are sure
# The deviations of the light under which it is trained, since a few photos show only a few lights.
BRIGHTNESS, TINT = 0.1, 0.02
SAMPLES_A_CLASS = 4096  # from each photo


class PixelSamples(NamedTuple):
    """Marked pixels, with the probabilities that patches of other photos gave them."""

    inputs: Tensor  # [M, filters + classes]
    labels: Tensor  # [M]
    weights: Tensor  # [M]: how many pixels each stands for
    is_possible: Tensor  # [M, classes]: false for a class that those other photos lack

    @classmethod
    def of(cls, filters: Tensor, probabilities: Tensor, labels: Tensor, is_possible: Tensor) -> "PixelSamples":
        """Draw from one photo. `labels` are `[height, width]`, and negative for pixels that are to be left out."""
        generator = torch.Generator().manual_seed(0)
        labels = labels.flatten()
        chosen, weights = [labels[:0]], [torch.empty(0)]
        for label in is_possible.nonzero()[:, 0].tolist():
            members = (labels == label).nonzero()[:, 0]
            count = min(len(members), SAMPLES_A_CLASS)
            if count:
                chosen.append(members[torch.randint(len(members), (count,), generator=generator)])
                weights.append(torch.full((count,), len(members) / count))
        indices = torch.cat(chosen)
        inputs = torch.cat([maps.flatten(1)[:, indices.to(maps.device)].cpu() for maps in (filters, probabilities)]).T
        return cls(inputs, labels[indices], torch.cat(weights), is_possible.expand(len(indices), -1))

    @classmethod
    def cat(cls, samples: Sequence["PixelSamples"]) -> "PixelSamples":
        return cls(*map(torch.cat, zip(*samples, strict=True)))


class PixelNetwork(NamedTuple):
    """The weights of a network with one hidden layer, which sees each pixel alone."""

    sharpness: Tensor  # []
    first: Tensor  # [HIDDEN, filters + classes]
    first_bias: Tensor
    second: Tensor  # [classes, HIDDEN]
    second_bias: Tensor
    strength: Tensor  # []: the factor on its corrections

    @classmethod
    def untrained(cls, num_classes: int) -> "PixelNetwork":
        """Return a network that corrects nothing."""
        first = torch.randn(HIDDEN, NUM_FILTERS + num_classes, generator=torch.Generator().manual_seed(0))
        first /= (3 * first.shape[1]) ** 0.5
        second = torch.zeros(num_classes, HIDDEN)
        return cls(
            torch.tensor(SHARPNESS), first, torch.zeros(HIDDEN), second, torch.zeros(num_classes), torch.tensor(1.0)
        )

    @classmethod
    def trained(cls, samples: PixelSamples) -> "PixelNetwork":
        """Train a network on the CPU. The same samples give the same network."""
        inputs, labels, weights, is_possible = samples
        network = cls.untrained(is_possible.shape[1])
        if len(labels.unique()) < 2:
            return network
        generator = torch.Generator().manual_seed(0)
        chances = weights * labels.bincount(weights)[labels] ** -BALANCE
        drawn = torch.multinomial(chances, STEPS * BATCH, replacement=True, generator=generator)
        inputs, labels, is_possible = _with_colour_jitter(inputs[drawn], generator), labels[drawn], is_possible[drawn]
        mean, whitening = _whitening(inputs)
        standardised = (inputs - mean) @ whitening

        optimiser = torch.optim.Adam([weight.requires_grad_() for weight in network[:-1]])
        for step in range(STEPS):
            batch = slice(step * BATCH, (step + 1) * BATCH)
            optimiser.param_groups[0]["lr"] = LEARNING_RATE * (1 - step / STEPS)
            with torch.enable_grad():
                correction = network.correction(standardised[batch].T).T
                logits = network.plain_logits(inputs[batch, NUM_FILTERS:]) + correction
                loss = functional.cross_entropy(logits.masked_fill(~is_possible[batch], -1e4), labels[batch])
                optimiser.zero_grad()
                (loss + PENALTY * correction.square().sum(1).mean()).backward()
            optimiser.step()

        network = cls(*(weight.detach() for weight in network))
        first = network.first @ whitening.T
        return network._replace(first=first, first_bias=network.first_bias - first @ mean)

    def plain_logits(self, probabilities: Tensor) -> Tensor:
        return self.sharpness * (probabilities + FLOOR).log()

    def correction(self, inputs: Tensor) -> Tensor:
        """Return `[..., classes, M]` for `[..., filters + classes, M]` inputs."""
        hidden = (self.first @ inputs).add_(self.first_bias[:, None]).relu_()
        return self.strength * LIMIT * ((self.second @ hidden + self.second_bias[:, None]) / LIMIT).tanh()

    def correction_of_maps(self, filters: Tensor, probabilities: Tensor) -> Tensor:
        """Return the `[N, classes, height, width]` corrections of whole photos."""
        if torch.compiler.is_exporting():
            return self.correction(torch.cat([filters, probabilities], 1).flatten(2)).view_as(probabilities)
        # The hidden values of so many pixels stay in a CPU's cache.
        step = 8192 if filters.is_cpu else 1 << 20
        blocks = zip(filters.flatten(2).split(step, 2), probabilities.flatten(2).split(step, 2), strict=True)
        return torch.cat([self.correction(torch.cat(block, 1)) for block in blocks], 2).view_as(probabilities)


def _with_colour_jitter(inputs: Tensor, generator: torch.Generator) -> Tensor:
    changes = BRIGHTNESS * torch.randn(len(inputs), 1, generator=generator)
    changes = changes + TINT * torch.randn(len(inputs), 3, generator=generator)
    return inputs * functional.pad((changes @ FILTER_COLOURS.T).exp(), (0, inputs.shape[1] - NUM_FILTERS), value=1.0)


def _whitening(inputs: Tensor) -> tuple[Tensor, Tensor]:
    """Return a mean and a matrix that whiten the filters, which are much alike. They double the probabilities."""
    filters = inputs[:, :NUM_FILTERS].double()
    variances, directions = torch.linalg.eigh(filters.T.cov())
    num_classes = inputs.shape[1] - NUM_FILTERS
    matrix = torch.block_diag(
        (directions * (variances.clamp(min=0) + 1e-5).rsqrt()).float(), 2 * torch.eye(num_classes)
    )
    return functional.pad(filters.mean(0).float(), (0, num_classes)), matrix
