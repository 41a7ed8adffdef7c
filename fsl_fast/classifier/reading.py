"""Reads examples as a task wants them, and gives them their groups."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

from fsl_fast._utils.errors import InputError
from fsl_fast.classifier.examples import Examples
from fsl_fast.classifier.fitted import Fitted
from fsl_fast.classifier.groups import read_grouped
from fsl_fast.classifier.tasks import read_for_task
from fsl_fast.classifier.tasks.bad_photos import read_bad
from fsl_fast.classifier.tasks.base import Task
from fsl_fast.io.load_options import LoadOptions
from fsl_fast.store.feature_set import Label

# One of a task's readers. It takes the examples, their labels or marks, the options, and the classes so far.
Reader: TypeAlias = Callable[[Any, Any, LoadOptions, Sequence[Label]], Examples]


class Given(NamedTuple):
    """The arguments of a call, as the user gave them."""

    examples: Any
    labels: Any = None  # or, for a segmenter, their marks
    groups: Any = None


def read_with(reader: Reader, given: Given, options: LoadOptions, classes: Sequence[Label] = ()) -> Examples:
    def read(options: LoadOptions) -> Examples:
        return reader(given.examples, given.labels, options, classes)

    return read_grouped(read, given.examples, given.groups, options)


def read_support(task: Task, given: Given, options: LoadOptions) -> tuple[Task, Examples]:
    """Read a support set, and return it with the task that it turns out to be for."""
    if isinstance(given.examples, Iterator):  # they may be read twice
        given = given._replace(examples=list(given.examples))
    wants_one_class = options.multi_label is False
    return read_for_task(task, lambda own: read_with(own.read_examples, given, options), keeps_task=wants_one_class)


def read_further(fitted: Fitted, reader: Reader, given: Given, options: LoadOptions) -> Examples:
    """Read examples whose labels or marks are to mean what the support set's do."""
    return _with_own_groups(fitted, reader, given, replace(options, legend=fitted.support.legend))


def read_bad_parts(given: Given, masks: Any, options: LoadOptions, fitted: Fitted | None = None) -> Examples:
    """Read known bad parts, for a new inspector or for that one."""

    def reader(examples: Any, labels: Any, options: LoadOptions, classes: Sequence[Label]) -> Examples:
        return read_bad(examples, labels, masks, options)

    if fitted is None:
        return read_with(reader, given, options)
    earlier = fitted.inspection.bad
    return _with_own_groups(fitted, reader, given, replace(options, legend=earlier.legend if earlier else None))


def _with_own_groups(fitted: Fitted, reader: Reader, given: Given, options: LoadOptions) -> Examples:
    """Read examples. If they were given no groups, the classifier's own column or pattern gives them where it can."""
    classes = fitted.support.classes
    if given.groups is None and fitted.group_rule is not None:
        with suppress(InputError):  # whatever needs the groups then says that they are missing
            return read_with(reader, given._replace(groups=fitted.group_rule), options, classes)
    return read_with(reader, given, options, classes)
