"""A model's card: its README.md, with the Hub's metadata in front. See docs/publishing.md."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from importlib.metadata import PackageNotFoundError, version
from numbers import Real
from pathlib import Path
from typing import NamedTuple

from huggingface_hub import ModelCardData

from ..models.layers import causal_lm
from ..models.loading import task_of
from ..records import Model
from ..rollout import describes_the_model
from .card_text import as_code, is_hub_id, public_name, public_text

CARD_FILE = "README.md"
_TAG = "hf_rlhf_ext"
_REWRITE_NOTE = "<!-- Each save writes this card again. To keep your own edits, delete this line. -->"
_SIGNS_OF_A_DRAFT = ("generated_from_trainer", "[More Information Needed]")
"""One of these is in each card that `Trainer`, TRL or peft writes."""
_PIPELINES = {
    None: "text-generation",
    "sequence_classification": "text-classification",
    "token_classification": "token-classification",
}
_LIBRARIES = ("hf-rlhf-ext", "transformers", "trl", "peft", "torch", "datasets")
_REACHES = {
    "all": "every token up to the one that is scored",
    "part": "the tokens since the reward's previous score",
    "span": "the scored span alone",
    "total": "every token, with the completion's total",
}


class RewardFacts(NamedTuple):
    name: str
    weight: float
    reach: str | float


class Method(NamedTuple):
    """How a trainer trains."""

    name: str
    """It completes the sentence "It was trained with ..."."""
    tag: str
    rewards: Sequence[RewardFacts] = ()


@dataclass
class CardNotes:
    """What the user, a recipe and the evaluations have told a trainer for its card."""

    model_name: str | None = None
    base_model: str | None = None
    has_warm_up: bool = False
    datasets: list[str] = field(default_factory=list)
    dataset_ids: list[str] = field(default_factory=list)
    """The Hub ids that the metadata lists, besides those in `datasets`."""
    dataset_configs: list[str] = field(default_factory=list)
    tags: list[str] = field(default_factory=list)
    tasks: list[str] = field(default_factory=list)
    language: str | None = None
    license: str | None = None
    figures: dict[int, dict[str, float]] = field(default_factory=dict)
    """The held-out metrics, by the number of steps that the measured weights had been trained for."""

    def add_figures(self, step: int, metrics: Mapping[str, object]) -> None:
        self.figures[step] = {
            name.removeprefix("eval_"): float(value)
            for name, value in metrics.items()
            if isinstance(value, Real) and describes_the_model(name)
        }


@dataclass(kw_only=True)
class Card:
    """All that a card says. `text` writes it."""

    model: Model
    name: str
    base_model: str
    """A Hub id or a folder. Empty for a model that was made in memory."""
    method: Method
    notes: CardNotes
    steps: int
    rows: int | None
    settings: Mapping[str, object]
    usage: str
    remarks: Sequence[str] = ()
    """Our own sentences about the saved files."""

    def text(self) -> str:
        sections = [
            f"---\n{self._metadata().to_yaml()}\n---",
            _REWRITE_NOTE,
            f"# {as_code(public_name(self.name))}",
            " ".join([self._origin(), *self.remarks]),
            f"## Usage\n\n```python\n{self.usage}\n```",
            self._rewards(),
            self._figures(),
            self._training(),
        ]
        return "\n\n".join(filter(None, sections)) + "\n"

    def _is_adapter(self) -> bool:
        return self.model is not causal_lm(self.model)

    def _metadata(self) -> ModelCardData:
        notes = self.notes
        tags = [_TAG, self.method.tag, "generated_from_trainer", *notes.tags, *notes.tasks[1:]]
        tags += getattr(self.model, "model_tags", None) or []
        dataset_ids = filter(is_hub_id, [*notes.datasets, *notes.dataset_ids])
        pipeline = _PIPELINES[task_of(type(causal_lm(self.model)).__name__)]
        return ModelCardData(
            base_model=self.base_model if is_hub_id(self.base_model) else None,
            datasets=list(dict.fromkeys(dataset_ids)) or None,
            language=notes.language and public_text(notes.language),
            license=notes.license and public_text(notes.license),
            library_name="peft" if self._is_adapter() else "transformers",
            model_name=public_name(self.name),
            pipeline_tag=public_text(notes.tasks[0]) if notes.tasks else pipeline,
            tags=list(dict.fromkeys(map(public_text, tags))),
        )

    def _origin(self) -> str:
        kind = "This adapter" if self._is_adapter() else "This model"
        base = _named(self.base_model, "") if self.base_model else "a model with no name"
        datasets = " and ".join(_named(name, "datasets/") for name in self.notes.datasets or self.notes.dataset_ids)
        if self.notes.dataset_configs:
            datasets += f" ({', '.join(map(as_code, self.notes.dataset_configs))})"
        on_data = f", on {datasets}" if datasets else ""
        if self.steps == 0:
            return f"{kind} comes from {base}. It is set up for {self.method.name}{on_data}, and not trained yet."
        warm_up = "a short supervised warm-up and then " if self.notes.has_warm_up else ""
        return f"{kind} was trained from {base} with {warm_up}{self.method.name}{on_data}."

    def _rewards(self) -> str:
        if not self.method.rewards:
            return ""
        rows = []
        for reward in self.method.rewards:
            meaning = _REACHES.get(str(reward.reach), "earlier tokens, discounted by this factor for each token")
            rows.append([as_code(reward.name), f"{reward.weight:g}", f"{as_code(reward.reach)}: {meaning}"])
        introduction = "A reward's reach says which tokens of a completion get the credit for a score."
        return f"## Rewards\n\n{introduction}\n\n{_table(['Reward', 'Weight', 'Reach'], rows)}"

    def _figures(self) -> str:
        """The first evaluation, if it came before training, and the last one of these weights or earlier ones."""
        figures = self.notes.figures
        last = max((step for step in figures if step <= self.steps), default=None)
        if last is None:
            return ""
        columns = {step: figures[step] for step in (0, last) if step in figures}
        headings = ["Before" if step == 0 else f"After step {step:,}" for step in columns]
        rows = [
            [as_code(name), *(f"{column[name]:.4g}" if name in column else "" for column in columns.values())]
            for name in sorted(figures[last], key=lambda name: "/" in name)  # the main metrics come first
        ]
        return f"## Held-out figures\n\n{_table(['Metric', *headings], rows)}"

    def _training(self) -> str:
        rows = [["steps", f"{self.steps:,}"]]
        if self.rows is not None:
            rows.append(["training rows", f"{self.rows:,}"])
        rows += [[as_code(name), as_code(value)] for name, value in self.settings.items()]
        versions = ", ".join(_versions())
        return f"## Training\n\n{_table(['Setting', 'Value'], rows)}\n\nVersions: {versions}."


def users_card(folder: Path) -> bytes | None:
    """The folder's README.md, if a person wrote it or has taken it over. None if there is none, or only a draft."""
    path = folder / CARD_FILE
    if not path.is_file():
        return None
    content = path.read_bytes()
    is_ours = f"- {_TAG}".encode() in content
    signs = [_REWRITE_NOTE] if is_ours else _SIGNS_OF_A_DRAFT
    return None if any(sign.encode() in content for sign in signs) else content


def _versions() -> Iterator[str]:
    for library in _LIBRARIES:
        with suppress(PackageNotFoundError):  # A checkout may run without being installed.
            yield f"{library} {version(library)}"


def _named(source: str, hub_section: str) -> str:
    """A link to a model or a dataset on the Hub, or the bare name of one that is not there."""
    if is_hub_id(source):
        return f"[{as_code(source)}](https://huggingface.co/{hub_section}{source})"
    return as_code(public_name(source))


def _table(headings: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [headings, ["---"] * len(headings), *rows])
