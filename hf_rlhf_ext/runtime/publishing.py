"""`create_model_card` and `push_to_hub` for any `Trainer`. `SafeTrainerMixin` inherits them. See docs/publishing.md."""

import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sized
from concurrent.futures import Future
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from accelerate.utils import is_peft_model
from huggingface_hub import CommitInfo
from transformers import Trainer
from transformers.utils import ADAPTER_CONFIG_NAME
from transformers.utils.hub import PushInProgress, hf_api

from ..models.load_info import source_name
from ..models.loading import BASE_BESIDE_ADAPTER
from ..models.precision import dtype_to_save_in
from ..models.saved_adapters import BASE_FOLDER, WARM_UP_FOLDER
from ..terminal import get_logger
from . import uploads
from .card_text import as_code, is_hub_id, public_name
from .card_usage import usage_example
from .checkpoints import checkpoints_in
from .model_card import CARD_FILE, Card, CardNotes, Method, users_card

logger = get_logger(__name__)

_TRL_METHODS = {
    "DPO": Method("DPO", "dpo"),
    "Reward": Method("the Bradley-Terry loss of a reward model", "reward-model"),
    "SFT": Method("supervised fine-tuning", "sft"),
}
"""By the `_name` of TRL's trainer."""
_SETTINGS_SHOWN = (
    *("learning_rate", "loss_type", "beta", "kl_coef", "importance_sampling_level", "num_generations"),
    *("max_completion_length", "max_length", "temperature", "seed"),
)
"""A card shows those of these that the config has. Other settings may hold paths, prompts or secrets."""


class PublishingMixin(Trainer if TYPE_CHECKING else object):  # type: ignore[misc]
    """Writes a model's card, and uploads the model with that card and nothing else."""

    # `with_safe_mixin` adds this class to a trainer that already exists, so `__init__` may never run.
    _base_name: str | None = None
    """The Hub id or folder of an adapter's base."""
    _has_warned_of_withheld_files = False
    push_in_progress: PushInProgress | None = None

    def create_model_card(
        self,
        model_name: str | None = None,
        dataset_name: str | None = None,
        tags: str | list[str] | None = None,
        *,
        language: str | None = None,
        license: str | None = None,
        finetuned_from: str | None = None,
        tasks: str | list[str] | None = None,
        dataset: str | list[str] | None = None,
        dataset_tags: str | list[str] | None = None,
        dataset_args: str | list[str] | None = None,
    ) -> None:
        """Write README.md in `output_dir`. The first three arguments are TRL's, and the others are `Trainer`'s.

        What is given here is also on each later card of this trainer. A README.md that a person wrote is kept.

        Args:
            model_name: The card's title. By default, the name of the repository or of `output_dir`.
            dataset_name, dataset: The training data, as Hub ids or file names.
            finetuned_from: The Hub id of the base model, if that was loaded from a folder.
            tasks: The first is the Hub's pipeline tag.
            dataset_tags, dataset_args: More Hub ids of datasets, and the names of their configurations.
        """
        self._follow_given_args()
        notes = self._card_notes
        notes.model_name = model_name or notes.model_name
        notes.base_model = finetuned_from or notes.base_model
        notes.datasets = _as_list(dataset_name) + _as_list(dataset) or notes.datasets
        notes.dataset_ids = _as_list(dataset_tags) or notes.dataset_ids
        notes.dataset_configs = _as_list(dataset_args) or notes.dataset_configs
        notes.tags = list(dict.fromkeys(notes.tags + _as_list(tags)))
        notes.tasks = _as_list(tasks) or notes.tasks
        notes.language = language or notes.language
        notes.license = license or notes.license

        folder = Path(self.args.output_dir)
        if not self.is_world_process_zero():
            return
        if users_card(folder) is None:
            folder.mkdir(parents=True, exist_ok=True)
            (folder / CARD_FILE).write_bytes(self._card_content())
        elif not self.is_in_train:  # TRL's trainers call this method at each checkpoint.
            logger.warning(f"{folder / CARD_FILE} is your own, and is kept. Delete it to get a new card.")

    def push_to_hub(
        self,
        commit_message: str | None = "End of training",
        blocking: bool = True,
        token: str | None = None,
        revision: str | None = None,
        private: bool | None = None,
        *,
        include_samples: bool | None = None,
        **card_arguments: Any,
    ) -> CommitInfo | Future[CommitInfo] | None:
        """Save the model in `output_dir`, and upload it with its tokenizer and its card. All processes call this.

        Args:
            include_samples: Also upload the report, the summary and the logged completions, which hold prompts and
                completions. By default, the config's `hub_include_samples`.
            card_arguments: Those of `create_model_card`.

        The other arguments and the result are those of `Trainer.push_to_hub`.
        """
        self._follow_given_args()
        self.callback_handler.on_push_begin(self.args, self.state, self.control)
        if self.hub_model_id is None:
            self.init_hf_repo(token=token, private=private)
        self.save_model(_internal_call=True)
        if not self.is_world_process_zero():
            return None
        self.create_model_card(**card_arguments)
        if include_samples is None:
            include_samples = self._includes_samples()
        upload = self._gather_results(include_samples=include_samples)
        self._add_model(Path(self.args.output_dir), upload)
        job = self._start_upload(upload, commit_message, token=token, revision=revision)
        if blocking:
            return job.result()
        job.add_done_callback(_warn_if_failed)
        return job

    def evaluate(self, eval_dataset: Any = None, *args: Any, **kwargs: Any) -> dict[str, float]:
        metrics = super().evaluate(eval_dataset, *args, **kwargs)
        if eval_dataset is None:
            self._note_held_out(metrics)
        return metrics

    def _follow_given_args(self) -> None:
        """A trainer that holds a copy of the user's config takes over its changes here, such as a `hub_model_id`."""

    # The card

    def _training_method(self) -> Method:
        """How this trainer trains. A subclass may override this."""
        trl_name = getattr(self, "_name", "SFT")
        return _TRL_METHODS.get(trl_name, Method(trl_name, trl_name.lower()))

    @cached_property
    def _card_notes(self) -> CardNotes:
        return CardNotes()

    def _note_held_out(self, metrics: Mapping[str, float], *, is_untrained: bool = False) -> None:
        """Keep an evaluation of `eval_dataset` for the card. Other rows may not be held out, so theirs is not kept."""
        self._card_notes.add_figures(0 if is_untrained else self._steps_of_weights(), metrics)

    def _steps_of_weights(self) -> int:
        """The number of steps that the model's present weights were trained for."""
        has_loaded_best = self.args.load_best_model_at_end and self.state.best_model_checkpoint and not self.is_in_train
        return self.state.best_global_step if has_loaded_best else self.state.global_step

    @contextmanager
    def _writing_card(self, folder: Path) -> Iterator[None]:
        """A model is saved inside this block, and peft then writes a local path into the README. This replaces that."""
        if not self.is_world_process_zero():
            yield
            return
        card = users_card(folder) or self._card_content()
        yield
        (folder / CARD_FILE).write_bytes(card)

    def _card_content(self) -> bytes:
        notes = self._card_notes
        hub_id = self.hub_model_id or self.args.hub_model_id
        if hub_id is not None and not is_hub_id(hub_id):
            hub_id = None
        folder_name = Path(self.args.output_dir).absolute().name
        settings = {name: getattr(self.args, name, None) for name in _SETTINGS_SHOWN}
        is_chat = bool(getattr(self._saved_tokenizer(), "chat_template", None))
        card = Card(
            model=self.model,
            name=notes.model_name or (hub_id or folder_name).rpartition("/")[2],
            base_model=notes.base_model or source_name(self.model),
            method=self._training_method(),
            notes=notes,
            steps=self._steps_of_weights(),
            rows=len(self.train_dataset) if isinstance(self.train_dataset, Sized) else None,
            settings={name: value for name, value in settings.items() if value is not None},
            usage=usage_example(self.model, hub_id, is_chat=is_chat, has_own_base=self._has_own_base()),
            remarks=self._card_remarks(),
        )
        return card.text().encode(errors="replace")

    def _card_remarks(self) -> list[str]:
        if (dtype := dtype_to_save_in(self.model)) is not None:
            name = str(dtype).removeprefix("torch.")
            return [f"It was trained and measured with float32 weights, and its final weights are saved in {name}."]
        if self._has_own_base():
            return ["The run changed that model before it trained the adapter, and the changed model comes with it."]
        if self._base_name is not None and not is_hub_id(self._public_base_name()):
            folder = as_code(self._public_base_name())
            return [f"Its base is not on the Hub: a downloaded copy of the adapter looks for it in {folder}."]
        return []

    def _saved_tokenizer(self) -> Any:
        """The tokenizer that `Trainer` saves with the model, or None."""
        return self.processing_class or getattr(self.data_collator, "tokenizer", None)

    # An adapter's base

    def _has_own_base(self) -> bool:
        """Whether the model is an adapter on a base that a run made and saved, such as the result of a warm-up."""
        if self._base_name is None or is_hub_id(self._base_name):
            return False
        base = Path(self._base_name)
        # A user's own model may have one of these names too. Ours lies in the folder of this run or of an earlier one.
        is_in_this_run = base.parent == Path(self.args.output_dir).absolute()
        is_in_earlier_run = (base.parent / ADAPTER_CONFIG_NAME).is_file() or bool(checkpoints_in(base.parent))
        return base.name in (BASE_FOLDER, WARM_UP_FOLDER) and (is_in_this_run or is_in_earlier_run)

    def _public_base_name(self) -> str:
        """The name by which an uploaded adapter knows its base."""
        if self._has_own_base():
            return BASE_BESIDE_ADAPTER
        base_name = self._base_name or self.model.active_peft_config.base_model_name_or_path or ""
        for name in (base_name, self._card_notes.base_model or ""):
            if is_hub_id(name):
                return name
        folder = f"./{public_name(base_name)}"  # With the dot, it can't be taken for somebody else's Hub id.
        return f"{folder}-model" if folder == BASE_BESIDE_ADAPTER else folder

    # Uploads

    def _push_from_checkpoint(self, checkpoint_folder: str) -> None:
        """`Trainer` calls this before the checkpoint is marked whole. `_push_checkpoint` does the job afterwards."""

    def _push_checkpoint(self, checkpoint: Path) -> None:
        """Start the uploads that `hub_strategy` asks for. As in `Trainer`, none starts while an earlier one runs."""
        args = self.args
        if not (args.push_to_hub and self.is_world_process_zero()) or args.hub_strategy == "end":
            return
        if not (args.hub_always_push or self.push_in_progress is None or self.push_in_progress.is_done()):
            return
        self.callback_handler.on_push_begin(args, self.state, self.control)
        if self.hub_model_id is None:  # `push_to_hub` was switched on after the trainer was made.
            self.init_hf_repo()
        message = f"Training in progress, step {self.state.global_step}"
        self.create_model_card()
        upload = self._gather_results(include_samples=self._includes_samples())
        self._add_model(checkpoint, upload)
        self._start_upload(upload, message).add_done_callback(_warn_if_failed)
        if args.hub_strategy in ("checkpoint", "all_checkpoints"):
            place = "last-checkpoint" if args.hub_strategy == "checkpoint" else checkpoint.name
            job = self._start_upload(self._gather_checkpoint(checkpoint), f"{message}, checkpoint", place=place)
            job.add_done_callback(_warn_if_failed)

    def _push_results(self) -> None:
        """Upload what is written after the model has gone to the Hub, and wait for that."""
        upload = self._gather_results(include_samples=self._includes_samples())
        self._start_upload(upload, "Update the model card").result()

    def _includes_samples(self) -> bool:
        return getattr(self.args, "hub_include_samples", False)  # Only an RL run has samples.

    def _new_upload(self) -> Path:
        return Path(tempfile.mkdtemp(prefix="_upload-", dir=self.args.output_dir))

    def _gather_results(self, *, include_samples: bool) -> Path:
        """A new folder to upload, with the card that is in `output_dir`."""
        upload = self._new_upload()
        run_folder = Path(self.args.output_dir)
        shutil.copyfile(run_folder / CARD_FILE, upload / CARD_FILE)
        if include_samples:
            uploads.gather_samples(run_folder, upload)
        return upload

    def _add_model(self, folder: Path, upload: Path) -> None:
        uploads.gather_model(folder, upload, self._saved_tokenizer())
        if self._has_own_base():
            uploads.gather_base(Path(str(self._base_name)), upload, self._saved_tokenizer())
        if is_peft_model(self.model):
            uploads.name_adapters_base(upload, self._public_base_name())

    def _gather_checkpoint(self, checkpoint: Path) -> Path:
        upload = self._new_upload()
        withheld = uploads.gather_checkpoint(checkpoint, upload, include_samples=self._includes_samples())
        if is_peft_model(self.model):
            uploads.name_adapters_base(upload, self._public_base_name())
        if withheld and not self._has_warned_of_withheld_files:
            self._has_warned_of_withheld_files = True
            logger.warning(
                f"{checkpoint.name} goes to the Hub without {', '.join(withheld)}, which may hold prompts or "
                "completions, so that copy cannot be resumed. hub_include_samples=True uploads such files too."
            )
        return upload

    def _start_upload(
        self,
        upload: Path,
        message: str | None,
        *,
        place: str | None = None,
        token: str | None = None,
        revision: str | None = None,
    ) -> Future[CommitInfo]:
        """Upload a folder from `_new_upload` in the background, after any earlier one, and then delete that folder."""
        has_weights = any(any(upload.glob(pattern)) for pattern in uploads.WHOLE_WEIGHTS)

        def send() -> CommitInfo:
            try:
                return hf_api().upload_folder(
                    repo_id=self.hub_model_id,
                    folder_path=upload,
                    path_in_repo=place,
                    commit_message=message,
                    token=token or self.args.hub_token,
                    revision=revision or self.args.hub_revision,
                    # The earlier weights may have been split into other files, which could be loaded in place of these.
                    delete_patterns=list(uploads.WHOLE_WEIGHTS) if has_weights else None,
                )
            finally:
                shutil.rmtree(upload, ignore_errors=True)

        job = hf_api().run_as_future(send)
        self.push_in_progress = PushInProgress([job])  # Jobs run in order, so the last one stands for them all.
        return job


def _warn_if_failed(job: Future[CommitInfo]) -> None:
    if (error := job.exception()) is not None:
        logger.warning(f"An upload to the Hub failed. The files are still in output_dir. {error}")


def _as_list(names: str | list[str] | None) -> list[str]:
    if isinstance(names, str | Path):
        return [str(names)]
    return [str(name) for name in names or []]
