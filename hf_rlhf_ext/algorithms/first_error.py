"""ProcessBench's measure of a step model: does it find the first wrong step, and leave sound solutions alone?"""

from torch import Tensor


def first_errors(wrong: Tensor) -> Tensor:
    """The first column where `wrong` (rows, columns) is true, or -1 for a row with none."""
    return wrong.int().argmax(1).where(wrong.any(1), -1)


def first_error_scores(predicted: Tensor, actual: Tensor) -> dict[str, float]:
    """Accuracy on rows with an error, on rows without, and their harmonic mean. Both arguments are (rows).

    A figure that needs a kind of row which is absent is left out.
    """
    hits, flawed = (predicted == actual).double(), actual >= 0
    groups = {"error_accuracy": flawed, "correct_accuracy": ~flawed}
    scores = {name: hits[rows].mean().item() for name, rows in groups.items() if rows.any()}
    if len(scores) == 2:
        a, b = scores.values()
        scores["f1"] = 2 * a * b / (a + b) if a + b else 0.0
    return scores
