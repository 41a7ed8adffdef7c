"""The tasks by the names under which a classifier's file holds them."""

from collections.abc import Callable
from typing import Any

from fsl_fast._utils.errors import InputError, SeveralLabelsError
from fsl_fast.classifier.examples import Examples
from fsl_fast.classifier.tasks.anomaly_detection import AnomalyDetection
from fsl_fast.classifier.tasks.base import Task
from fsl_fast.classifier.tasks.classification import Classification
from fsl_fast.classifier.tasks.multi_label import MultiLabel
from fsl_fast.classifier.tasks.segmentation import Segmentation

TASKS: dict[str, Task] = {
    task.name: task for task in (Classification(), AnomalyDetection(), Segmentation(), MultiLabel())
}


def task_for(support: Any, good: Any = None, masks: Any = None, *, multi_label: bool = False) -> tuple[Task, Any]:
    """Return the task that these arguments of `fit` ask for, and its examples."""
    if multi_label and (good is not None or masks is not None):
        raise InputError("--multi-label is for the labels of a support set. Leave it out, or --good and --masks.")
    if multi_label:
        return TASKS[MultiLabel.name], support
    if good is not None:
        return TASKS[AnomalyDetection.name], good
    if masks is not None:
        return TASKS[Segmentation.name], support
    return TASKS[Classification.name], support


def read_for_task(task: Task, read: Callable[[Task], Examples], *, keeps_task: bool = False) -> tuple[Task, Examples]:
    """Return the task and its support set.

    Examples that clearly have several labels a photo choose that task, or are refused with `keeps_task`.
    """
    try:
        return task, read(task)
    except SeveralLabelsError as error:
        if keeps_task or not error.is_meant or task.name != Classification.name:
            raise
    return TASKS[MultiLabel.name], read(TASKS[MultiLabel.name])
