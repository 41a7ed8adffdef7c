"""Puts another head on a trained encoder."""

from typing import Any

from fsl_fast._utils.errors import InputError
from fsl_fast.methods import MethodSource, build_method, method_class, method_name
from fsl_fast.methods.base import Method
from fsl_fast.methods.metric import MetricMethod
from fsl_fast.methods.nca import NCA

# A scale has a usual value, and a baseline's classifier serves only its training.
NEED_NO_TRAINING = ("backbone.", "scale.", "classifier.")
ENCODING = ("separate_encoders", "fce", "fce_joint", "fce_steps")  # options that are part of the encoder


def with_head(model: Method, method: MethodSource | None, options: dict[str, Any]) -> Method:
    """The new head shares the encoder, and keeps whatever else the two have in common."""
    if isinstance(method, Method):
        raise InputError("method must be a name or a Method's class. To score an instance, pass it as the model.")
    kind = type(model) if method is None else method_class(method)
    if kind is type(model):
        if options.items() <= model.options.items():
            return model
        options = model.options | options
    elif parts := {key: model.options[key] for key in ENCODING if model.options.get(key)}:
        if issubclass(kind, MetricMethod) and kind is not NCA:
            options = parts | options
        else:
            raise InputError(f"This run embeds with {next(iter(parts))}, which {method_name(kind)} cannot use.")
    head = build_method(kind, model.backbone, model.info, options)

    trained, differing = model.state_dict(), []
    if getattr(head, "metric", None) != getattr(model, "metric", None):
        differing.append("scale")
    if type(getattr(head, "context", None)) is not type(getattr(model, "context", None)):
        differing.append("context")
    kept = {
        key: trained[key]
        for key, fresh in head.state_dict().items()
        if key in trained and trained[key].shape == fresh.shape and key.partition(".")[0] not in differing
    }
    head.load_state_dict(kept, strict=False)
    untrained = [key for key, _ in head.named_parameters() if key not in kept and not key.startswith(NEED_NO_TRAINING)]
    if untrained:
        raise InputError(f"This {method_name(kind)} head has weights of its own, so it must be trained: fslfast train")
    return head
