"""Find out which strategy pays on a model and a task. It needs the `eval` extra."""

from stbon_engine.evaluation.errors import EvaluationError

try:
    from stbon_engine.evaluation.evaluation import evaluate, load_task
    from stbon_engine.evaluation.plot import draw
except ModuleNotFoundError as error:
    raise EvaluationError(
        f"Evaluation needs {error.name}. Install stbon with its eval extra: 'stbon[eval]'."
    ) from error
from stbon_engine.evaluation.report import Report
from stbon_engine.evaluation.tasks import Item, Task

__all__ = ["EvaluationError", "Item", "Report", "Task", "draw", "evaluate", "load_task"]
