"""A memory-augmented network (Santoro et al., 2016): an LSTM reads the images in turn, each label one step late.

Its heads read an external memory by cosine, and write either to the slot that they last read or to a least used one.
"""

from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from fsl_fast._utils.errors import InputError
from fsl_fast._utils.randomness import shuffled
from fsl_fast._utils.tensors import in_float32
from fsl_fast.datasets.episodes import Episodes, episode_labels
from fsl_fast.methods.base import Info, Method
from fsl_fast.methods.parts.head import Classifier, Head

UNITS = 200  # of the LSTM
SLOTS = 128  # of the memory
SLOT_WIDTH = 40
HEADS = 4  # each of which reads and writes
USAGE_DECAY = 0.95  # the share of a slot's usage that is left after a step
IMAGE_UNITS = 92  # the units that hold one image at the start of a training
IMAGE_WIDTH = 32  # the part of a slot that does


class State(NamedTuple):
    """What the network carries from one step to the next, for a batch of B sequences."""

    hidden: Tensor  # [B, UNITS]
    cell: Tensor  # [B, UNITS]
    memory: Tensor  # [B, SLOTS, SLOT_WIDTH]
    usage: Tensor  # [B, SLOTS]
    read_weights: Tensor  # [B, HEADS, SLOTS]
    reads: Tensor  # [B, HEADS · SLOT_WIDTH]


class MANN(Method):
    """Read the support set into an LSTM with an external memory, and then read each query.

    It must be trained, and it can tell apart only as many classes as a training episode had. This method has no
    options.
    """

    copies_support = True
    recipe: ClassVar[Mapping[str, Any]] = {
        "way": 5,
        "query": 5,
        "episodes": 3000,
        "batch": 16,
        "lr": 0.003,
        "weight_decay": 0.0,
        "backbone": "pixels",
        "backbone_on_embeddings": "pixels",
        "image_size": 20,
    }

    def __init__(self, backbone: nn.Module, info: Info) -> None:
        super().__init__(backbone, info)
        self.images = nn.Sequential(nn.Linear(info.width, 4 * UNITS, bias=False), nn.BatchNorm1d(4 * UNITS))
        self.labels = nn.Embedding(info.way + 1, 4 * UNITS)  # the last stands before the first image
        self.recurrent = nn.Linear(UNITS + HEADS * SLOT_WIDTH, 4 * UNITS, bias=False)
        self.heads = nn.Linear(UNITS, HEADS * (2 * SLOT_WIDTH + 1))
        self.log_sharpness = nn.Parameter(torch.tensor(2.0))
        self.output = nn.Linear(UNITS + HEADS * SLOT_WIDTH, max(info.way, 1))
        self.max_way = info.way
        self._initialise()

    @torch.no_grad()
    def _initialise(self) -> None:
        """Set weights that already store an image with the label that comes a step later, roughly.

        Plain random weights take most of a training to find that out. So some units start with the image, as many with
        the one before, and the rest with its label. A head reads by the first, and writes the other two to a free slot.
        """
        image = slice(IMAGE_UNITS)
        previous = slice(IMAGE_UNITS, 2 * IMAGE_UNITS)
        label = slice(2 * IMAGE_UNITS, None)

        # Four rows feed the LSTM: its input, forget and output gates, and the candidate for its cell.
        gains, biases = (parameter.view(4, UNITS) for parameter in self.images[1].parameters())
        biases[:3] = torch.tensor([[1.0], [-2.0], [1.0]])
        gains[1] = 0.1
        gains[:, IMAGE_UNITS:] = 0.1
        self.labels.weight.view(-1, 4, UNITS)[..., : 2 * IMAGE_UNITS] *= 0.05
        self.recurrent.weight.mul_(0.2)
        self.recurrent.weight.view(4, UNITS, -1)[3, previous, image] += 2 * torch.eye(IMAGE_UNITS)

        self.heads.weight.mul_(0.1)
        keys, additions, _ = self.heads.weight.view(HEADS, -1, UNITS).split(SLOT_WIDTH, 1)
        projection = 0.2 * torch.randn(HEADS, IMAGE_WIDTH, IMAGE_UNITS)
        keys[:, :IMAGE_WIDTH, image] += projection
        additions[:, :IMAGE_WIDTH, previous] += projection
        additions[:, IMAGE_WIDTH:, label] += 0.4 * torch.randn_like(additions[:, IMAGE_WIDTH:, label])
        self.heads.bias.view(HEADS, -1)[:, -1] = -3  # the write gate favours a least used slot

    def loss(self, episodes: Episodes) -> Tensor:
        """Return the loss of a sequence in which every image is a query, in a random order, and then gets its label."""
        rows = self.embed(episodes.images.flatten(0, 2), "query").unflatten(0, (len(episodes.seeds), -1))
        order = shuffled(rows.shape[1], episodes.seeds)
        labels = episode_labels(episodes.way, episodes.images.shape[2], rows.device)[order]
        with in_float32(rows):
            sequences = rows.gather(1, order[..., None].expand_as(rows))
            logits = self._logits(self._read(sequences, labels), episodes.way)
        return functional.cross_entropy(logits.flatten(0, 1), labels.T.flatten())

    def condition(self, support: Tensor, labels: Tensor, num_classes: int) -> Classifier:
        if num_classes > self.info.way:
            raise InputError(f"This MANN was trained {self.info.way}-way, and has no more labels. Lower --way.")
        order = shuffled(len(labels), labels.new_zeros(()))
        with in_float32(support):
            state = self._read(support[:, order], labels[order].expand(len(support), -1))[-1]
        return Head(self._answer, last_label=labels[order[-1:]], num_classes=num_classes, **state._asdict())

    def _answer(self, query: Tensor, last_label: Tensor, num_classes: int, **state: Tensor) -> Tensor:
        """Read each query into its own copy of the state, and return the log-probabilities."""
        copies = {}
        for name, tensor in state.items():
            copies[name] = tensor[:, None].expand(-1, query.shape[1], *tensor.shape[1:]).flatten(0, 1)
        with in_float32(query):
            inputs = self.images(query.flatten(0, 1)) + self.labels(last_label)
            logits = self._logits([self._step(State(**copies), inputs)], num_classes)
        return logits.log_softmax(-1).view(*query.shape[:2], num_classes)

    def _read(self, rows: Tensor, labels: Tensor) -> list[State]:
        """Read `[B, length, D]` sequences, each label one step after its row, and return the state after each row."""
        batch, length, _ = rows.shape
        late_labels = functional.pad(labels[:, :-1], (1, 0), value=self.info.way)
        inputs = self.images(rows.flatten(0, 1)).view(batch, length, -1) + self.labels(late_labels)
        state = State(
            hidden=rows.new_zeros(batch, UNITS),
            cell=rows.new_zeros(batch, UNITS),
            memory=rows.new_zeros(batch, SLOTS, SLOT_WIDTH),
            usage=rows.new_zeros(batch, SLOTS),
            read_weights=rows.new_zeros(batch, HEADS, SLOTS),
            reads=rows.new_zeros(batch, HEADS * SLOT_WIDTH),
        )
        states = []
        for step_inputs in inputs.unbind(1):
            state = self._step(state, step_inputs)
            states.append(state)
        return states

    def _step(self, state: State, inputs: Tensor) -> State:
        """Run the LSTM for one step, write to the memory, read from it, and return the new state."""
        gates = inputs + self.recurrent(torch.cat([state.hidden, state.reads], 1))
        input_gate, forget_gate, output_gate = gates[:, : 3 * UNITS].sigmoid().chunk(3, 1)
        cell = forget_gate * state.cell + input_gate * gates[:, 3 * UNITS :].tanh()
        hidden = output_gate * cell.tanh()
        heads = self.heads(hidden).unflatten(1, (HEADS, -1))
        keys, additions = heads[..., :-1].tanh().chunk(2, -1)
        write_gate = heads[..., -1:].sigmoid()

        least_used = torch.zeros_like(state.read_weights)
        least_used.scatter_(2, state.usage.argsort(stable=True)[:, :HEADS, None], 1.0)
        write_weights = least_used.lerp(state.read_weights, write_gate)
        erased = state.memory * (1 - least_used[:, 0, :, None])
        memory = torch.baddbmm(erased, write_weights.mT, additions)

        lengths = torch.linalg.vector_norm(memory, dim=2)[:, None] + 1e-3
        cosines = functional.normalize(keys, dim=2) @ memory.mT / lengths
        read_weights = (cosines * self.log_sharpness.exp()).softmax(2)
        usage = USAGE_DECAY * state.usage + (read_weights + write_weights).detach().sum(1)
        reads = (read_weights @ memory).flatten(1)
        return State(hidden, cell, memory, usage, read_weights, reads)

    def _logits(self, states: list[State], num_classes: int) -> Tensor:
        """Return the `[states, B, num_classes]` logits."""
        outputs = torch.stack([torch.cat([state.hidden, state.reads], 1) for state in states])
        return self.output(outputs)[..., :num_classes]
