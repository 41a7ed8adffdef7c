"""What features remember of the encoder that made them, so that those of two encoders are never compared."""

import math
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from fsl_fast._utils.errors import InputError
from fsl_fast.io.decoding import Decoding
from fsl_fast.io.load_options import ValueMapping
from fsl_fast.io.opening import NO_MAPPING
from fsl_fast.store.features import RowLayout

# Shares of a fingerprint's length. At the precision of TF32, DINOv2 moves by 0.0025.
SAME_FINGERPRINT = 0.01
SAME_WITH_OTHER_LAYERS = 0.0005


@dataclass(frozen=True)
class EncoderRecord:
    """An encoder's description. docs/formats.md lists the keys under which files hold it.

    It must survive a library's upgrade, which renames weights and layers. So `identity` is of the weights' values, and
    two encoders whose layers differ are still the same if their fingerprints, of one image, agree.
    """

    name: str
    identity: str
    backbone: str | None = None  # the name of a backbone alone
    model: str | None = None  # or the folder of a run
    decoding: Decoding | None = None  # None if it takes stored embeddings
    precision: str = "float32"  # older files may say "auto"
    decodes_exactly: bool = True  # otherwise a large JPEG is decoded at a reduced size
    layers_digest: str | None = None
    fingerprint: Sequence[float] | None = None  # files of the first release have none
    width: int | None = None  # of the embedding
    patch_side: int | None = None  # the shorter side at which it sees a photo, if it gives patches
    layout: RowLayout = field(default_factory=RowLayout)  # of all that it gives

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "EncoderRecord":
        precision = stored.get("precision", "float32")
        return cls(
            name=stored["name"],
            identity=stored["identity"],
            backbone=stored.get("backbone"),
            model=stored.get("model"),
            decoding=Decoding.of(stored["decoding"]) if stored.get("decoding") else None,
            precision=precision,
            decodes_exactly=stored.get("decodes_exactly", precision == "float32"),
            layers_digest=stored.get("layers"),
            fingerprint=stored.get("fingerprint"),
            width=stored.get("width"),
            patch_side=stored.get("side"),
            layout=RowLayout.from_json(stored),
        )

    def as_json(self, layout: RowLayout | None = None) -> dict[str, Any]:
        """Return the record as a file holds it. `layout` is that of the file's rows, which may lack some features."""
        optional = {
            "backbone": self.backbone,
            "model": self.model,
            "layers": self.layers_digest,
            "fingerprint": self.fingerprint,
            "width": self.width,
            "side": self.patch_side,
        }
        return {
            "name": self.name,
            "identity": self.identity,
            "decoding": self.decoding.as_json() if self.decoding else None,
            "precision": self.precision,
            "decodes_exactly": self.decodes_exactly,
            **{key: value for key, value in optional.items() if value is not None},
            **(layout or self.layout).as_json(),
        }

    @property
    def value_mapping(self) -> ValueMapping:
        return self.decoding.value_mapping if self.decoding else ValueMapping()

    def needs_images_for(self, other: "EncoderRecord | None") -> bool:
        """Return whether this encoder gives patches, which stored features of the `other` one lack."""
        return self.patch_side is not None and (other is None or other.patch_side is None)

    @property
    def is_exact(self) -> bool:
        """Whether an image gets the same features on every machine, up to float32's rounding."""
        return self.precision == "float32" and self.decodes_exactly


def check_same_encoder(
    first: EncoderRecord | None, first_source: str, second: EncoderRecord | None, second_source: str
) -> None:
    """Refuse features of two encoders. The sources name those features in the message."""
    if first is None or second is None:
        return
    if first.identity != second.identity or _fingerprints_differ(first, second):
        fix = "Embed both with one."
        if first.decoding and second.decoding and first.decoding.crops != second.decoding.crops:
            fix += " Only one of these crops its photos, as --crop does."
        raise InputError(
            f"Embeddings of two encoders cannot be compared: {first.name} ({first.identity[:8]}) for {first_source}, "
            f"and {second.name} ({second.identity[:8]}) for {second_source}. {fix}"
        )
    if first.value_mapping.conflicts_with(second.value_mapping):  # the user has asked for it, or it was refused before
        warnings.warn(
            f"The images were read in two ways: {first.value_mapping} for {first_source}, and {second.value_mapping} "
            f"for {second_source}. Unless they are from two cameras, give both the same --value-range and --bands.",
            stacklevel=2,
        )


def check_read_alike(stored: Sequence[tuple[EncoderRecord | None, str]], given: ValueMapping = NO_MAPPING) -> None:
    """Refuse stored features whose images were read with another range or other bands than the first one's.

    Each comes with the name of its source. A way of reading that the user has `given` passes, as for a second camera.
    """
    mappings = [(record.value_mapping, source) for record, source in stored if record and record.value_mapping]
    if not mappings:
        return
    first, first_source = mappings[0]
    for mapping, source in mappings[1:]:
        if mapping.conflicts_with(first) and mapping.conflicts_with(given | first):
            raise InputError(
                f"The images were read in two ways: {first} for {first_source}, and {mapping} for {source}. "
                "Embed both with the same --value-range and --bands. If they are from two cameras, name each file "
                f"by itself, and set those flags to what {source} has."
            )


def _fingerprints_differ(first: EncoderRecord, second: EncoderRecord) -> bool:
    """Return whether they differ by more than another device's rounding."""
    if first.fingerprint is None or second.fingerprint is None:
        return False
    allowed = SAME_FINGERPRINT if first.layers_digest == second.layers_digest else SAME_WITH_OTHER_LAYERS
    return math.dist(first.fingerprint, second.fingerprint) > allowed * math.hypot(*first.fingerprint)
