"""The tasks by the names under which a classifier's file holds them."""

from typing import Any

from fsl_fast.classifier.tasks.anomaly_detection import AnomalyDetection
from fsl_fast.classifier.tasks.base import Task
from fsl_fast.classifier.tasks.classification import Classification

TASKS: dict[str, Task] = {task.name: task for task in (Classification(), AnomalyDetection())}


def task_for(**arguments: Any) -> tuple[Task, Any]:
    """Return the task whose `examples_argument` was given, and those examples. With none, it is classification."""
    for task in TASKS.values():
        examples = arguments.get(task.examples_argument)
        if examples is not None:
            return task, examples
    return TASKS[Classification.name], None
