"""One completion for each evaluation prompt, shared out over the processes and gathered again."""

from collections.abc import Callable
from typing import Any

from accelerate.utils import gather_object

from ..algorithms.statistics import alone
from ..rewards.protocol import call_by_keyword
from ..rollouts.collecting import Experience
from ..rollouts.credit import Credit
from ..rollouts.prompts import Prompts
from ..rollouts.records import Evaluation
from ..rollouts.schedule import Schedule
from .processes import means, total


def own_rows(prompts: Prompts, schedule: Schedule) -> list[int]:
    """With fewer prompts than processes, each takes all: none is then left with an empty batch."""
    shared = len(prompts) >= schedule.processes
    return list(range(schedule.rank, len(prompts), schedule.processes) if shared else range(len(prompts)))


def gathered_evaluation(
    prompts: Prompts,
    rows: list[int],
    experience: Experience,
    credit: Credit,
    tokenizer: Any,
    compute_metrics: Callable[..., dict[str, float]] | None,
) -> Evaluation:
    """The same on every process, in the dataset's order."""
    shared = len(rows) < len(prompts)
    advantages = credit.assign(experience, total if shared else alone).advantages
    own = list(zip(rows, experience.episodes(advantages, tokenizer), experience.completions.ids(), strict=True))
    rows, episodes, ids = map(list, zip(*sorted(gather_object(own) if shared else own), strict=True))

    metrics = means(experience.figures(), gather=shared)
    if compute_metrics is not None:
        arguments = prompts.reward_arguments(rows, ids, [episode.completion for episode in episodes])
        found = call_by_keyword(compute_metrics, arguments | {"trainer_state": experience.arguments["trainer_state"]})
        metrics |= {name: float(value) for name, value in found.items()}
    return Evaluation(metrics, episodes)
