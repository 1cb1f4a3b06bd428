"""The output folder: which run it belongs to, and how far that has come."""

import json
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from torch.distributed import ProcessGroup

from longshard.data import MixedSequences
from longshard.dtensor import UserError
from longshard.models.internal import tokenizer_digest
from longshard.storage import durable, model_files
from longshard.train.internal import Growth
from longshard.train.stages import Stage

from ..lora import lora_config, target_names
from ..options import LONGEST, PRESET
from .earlier_run import has_begun, read_record
from .inputs import Inputs
from .optimizer_options import Schedule
from .options import TrainOptions
from .record import FORMAT, MODEL_DIGEST, RECORD, TOKENS_DIGEST, TextSettings, config_digest
from .schedule import peak_rate, phases

_OF_DATA = {TOKENS_DIGEST, "--data-weights", "--packing", "--seq-len"}
"""The settings that `--new-data` lets change."""
_OF_DECAY = {"--schedule", "--decay"}
"""The settings that may change when a run with a stable learning rate grows, and is to end with a decay."""


def identify_model(options: TrainOptions, inputs: Inputs, group: ProcessGroup | None = None) -> str:
    """Compute the digest of `--model` that `run.json` holds. With a group, its ranks share the reading."""
    return inputs.model.weights.digest(group)[:16] if inputs.model.weights else options.model


class Output:
    """A run's folder. Only the first rank, which `leads`, writes to it.

    Args:
        options: The command's options.
        inputs: The model and the data that they name.
        data_ranks: The number of CP groups, which is the default batch size.
        model_digest: The result of `identify_model`.
        leads: Whether this is the first rank.

    Raises:
        UserError: If the folder holds anything but this run.
    """

    def __init__(
        self, options: TrainOptions, inputs: Inputs, data_ranks: int, model_digest: str, *, leads: bool = True
    ) -> None:
        self.folder, self._options, self._inputs = options.output, options, inputs
        self._data_ranks, self._leads = data_ranks, leads
        self.checkpoints = self.folder / "checkpoints"
        self.model, self.adapter = self.folder / "model", self.folder / "adapter"
        self._model_digest = model_digest
        self._evaluation = [options.steps, inputs.held_digest, options.eval_sequences] if inputs.held_out else None
        self.read()

    def read(self) -> None:
        """Read the folder's record, and compare it with the flags. Until the folder is locked, it may change."""
        options, earlier = self._options, read_record(self.folder)
        # An adapter cannot hold an extended context. And a run that has merged once merges again, or the old model
        # would be mistaken for the new adapter's.
        self.wants_model = not options.lora_rank or options.merge or bool(options.extend_context) or self.model.exists()
        self.result = self.model if self.wants_model else self.adapter
        self._exports = [self.adapter] if options.lora_rank else []
        if self.wants_model:
            self._exports.append(self.model)
        form = f"{options.export_dtype}, stochastic" if options.stochastic_rounding else options.export_dtype
        self._wanted = [options.steps, form if self.wants_model else "adapter"]
        self.batch_size: int = options.batch_size or earlier.get("batch_size", self._data_ranks)
        """A default stays what it was when the run began, however many ranks there are now."""
        if (tokens := -(-self.batch_size // self._data_ranks) * self._inputs.seq_len) > LONGEST:
            raise UserError(
                f"A CP group's micro-batch would have {tokens:,} tokens, and the limit is {LONGEST:,}. "
                "Lower --batch-size, and raise --accumulate."
            )
        settings = _settings(options, self._inputs, self.batch_size, self._model_digest)
        earlier = earlier if has_begun(self.folder) else {}
        self._settings_before = earlier.get("settings", settings)
        self._steps_before = earlier.get("steps", options.steps)
        self.record: dict[str, Any] = {"format": FORMAT, "exported": None, "data_since": 0, "grown": None} | earlier
        """What `run.json` is to hold. The manual describes its entries."""
        self.record |= {"settings": settings, "steps": options.steps, "batch_size": self.batch_size}
        # A run that has begun keeps the parameters that its checkpoints have.
        self.record.setdefault("lora_tokens", [] if earlier else self._inputs.untrained_tokens)
        self.record["date"] = self._inputs.date and self._inputs.date.isoformat()
        changed = [name for name, now in settings.items() if self._settings_before.get(name) != now]
        self.has_new_data = not _OF_DATA.isdisjoint(changed)
        if self._leads:
            self._refuse_changes(changed)
            self._refuse_unlearnable_data()
        self._check_steps_left((self.record["exported"] or [0])[0])

    def lock(self) -> AbstractContextManager[object]:
        """Lock the folder against other commands, until the result's `with` block ends."""
        self.folder.mkdir(parents=True, exist_ok=True)
        try:
            # The ranks of a command that was just killed take a moment to go.
            return FileLock(self.folder / ".lock").acquire(timeout=5)
        except Timeout:
            raise UserError(f"Another longshard train is writing to {self.folder}.") from None

    def check_descends(self, steps_done: int) -> None:
        """Refuse to go on from a step before that of the exported weights, which the run would then replace."""
        exported_step = self.record["exported"][0] if self.record["exported"] else self._steps_before
        kept = [folder for folder in (self.model, self.adapter) if model_files.has_weights(folder)]
        if not kept or steps_done >= exported_step:
            return
        start = f"its newest checkpoint is of step {steps_done}" if steps_done else "it has no checkpoint"
        use = f"pass --model {self.model} with another --output" if self.model in kept else "merge them with peft"
        damage = " Some of the export's files are missing or damaged." if self.was_exported else ""
        raise UserError(
            f"{kept[0]} holds the only weights of step {exported_step}, and this run cannot go on from them, because "
            f"{start}.{damage} To train those weights further, {use}. To go on from step {steps_done} all the same, "
            f"first move {' and '.join(map(str, kept))} away."
        )

    def begin(self, steps_done: int) -> None:
        """Record the run, and what changes from the step that it resumes from."""
        self._check_steps_left(steps_done)
        # A checkpoint from before the current data has no position in it.
        if self.has_new_data or steps_done < self.record["data_since"]:
            self.record["data_since"] = steps_done
        # After a fall back to an earlier checkpoint, a stable rate must not be held at what its later decay reached.
        if self.grown and steps_done < self.grown.step and self._settings_before["--schedule"] != Schedule.COSINE:
            last = phases(self._options)[-1]
            self.record["grown"] = Growth(steps_done, last.peak_rate) if steps_done in last.steps else None
        if (options := self._options).steps > self._steps_before:
            schedule, decay = Schedule(self._settings_before["--schedule"]), self._settings_before.get("--decay")
            shorter = phases(replace(options, steps=self._steps_before, schedule=schedule, decay=decay), self.grown)[-1]
            is_under_way = steps_done > options.base_steps + options.dense_steps
            self.record["grown"] = Growth(steps_done, shorter.rate(steps_done)) if is_under_way else None
        if self._leads:
            self._record_sources()
        self._write()

    def epoch_notes(self, steps_done: int, position: int) -> list[str]:
        """Return a line for each source on how many epochs of it the run will have taken at its end.

        Args:
            steps_done: The step that the run resumes from.
            position: The number of sequences of the current data that those steps have taken.
        """
        options, sequences = self._options, self._inputs.sequences
        epochs = sequences.epochs(position + (options.steps - steps_done) * self.batch_size * options.accumulate)
        lines = [
            f"{label}: by step {options.steps:,} the run takes {_rounded(count)} epochs of it"
            for label, count in zip(self._inputs.corpora, epochs, strict=True)
        ]
        if not isinstance(sequences, MixedSequences):
            return [f"{lines[0]}."]
        shares = (_rounded(100 * float(share)) for share in sequences.shares)
        return [f"{line}, at a weight of {share}% of the tokens." for line, share in zip(lines, shares, strict=True)]

    @property
    def stops_at_end_of_turn(self) -> bool:
        """Whether the export stops on the chat template's end of turn, which training on text alone does not teach."""
        return self._inputs.has_prompts or bool(self.record["data_since"])  # earlier data may have held chats

    @property
    def grown(self) -> Growth | None:
        """Where `--steps` last grew while the last stage was under way, if it has."""
        return Growth(*self.record["grown"]) if self.record["grown"] else None

    @property
    def was_exported(self) -> bool:
        """Whether the result that the flags ask for has been exported. It may have been damaged since."""
        return bool(self.record["exported"] == self._wanted)

    def is_finished(self) -> bool:
        """Tell whether the result that the flags ask for has been exported, and is still intact."""
        files = self.record.get("files", {})
        return self.was_exported and all(
            model_files.is_intact(each, files.get(each.name, ())) for each in self._exports
        )

    @property
    def lacks_evaluation(self) -> bool:
        """Whether the last step's weights have not been measured on this held-out data."""
        return self._evaluation not in (None, self.record.get("evaluated"))

    def note_end(self) -> None:
        """Record that the result is exported and evaluated."""
        files = {folder.name: model_files.exported_files(folder) for folder in self._exports}
        evaluated = self._evaluation or self.record.get("evaluated")
        self.record |= {"exported": self._wanted, "files": files, "evaluated": evaluated}
        self._write()

    def _refuse_changes(self, changed: list[str]) -> None:
        options, before, now = self._options, self._settings_before, self.record["settings"]
        allowed = set(_OF_DATA) if options.new_data else set()
        has_grown = options.steps > self._steps_before
        if has_grown and options.schedule == Schedule.WSD and before["--schedule"] != Schedule.COSINE:
            allowed |= _OF_DECAY
        refused = [name for name in changed if name not in allowed]
        changes = [f"{name} was {before.get(name)}, now {now[name]}" for name in refused]
        if options.steps < self._steps_before:
            changes.append(f"--steps was {self._steps_before}, now {options.steps}, and may only grow")
        advice = "" if _OF_DATA.isdisjoint(refused) else " To go on with its weights on other data, pass --new-data."
        if changes:
            raise UserError(
                f"{self.folder} holds a different run: {'; '.join(changes)}. "
                f"Repeat its settings to resume it, or choose another --output.{advice}"
            )

    def _refuse_unlearnable_data(self) -> None:
        frozen = [each for each in self._inputs.untrained_tokens if each not in self.record["lora_tokens"]]
        if self.has_new_data and frozen:
            raise UserError(
                f"The new chats need {self._token_names(frozen)}, which the model has never learned, and which this "
                "run's adapter cannot train. Export the run with --merge, and start another run from that model."
            )

    def token_notes(self) -> list[str]:
        """Return a line on the tokens whose rows train beside the adapter, if there are any."""
        if not (ids := self.record["lora_tokens"]):
            return []
        return [
            f"{self._token_names(ids)}: untrained in this model, so these rows of the embedding and the head train too."
        ]

    def _token_names(self, ids: list[int]) -> str:
        return ", ".join(self._inputs.model.tokenizer.convert_ids_to_tokens(ids))

    def _record_sources(self) -> None:
        """Record what `longshard export` needs besides a checkpoint. Checkpoints of earlier data keep their own."""
        options, tokenizer, since = self._options, self._inputs.model.tokenizer, self.record["data_since"]
        text = TextSettings(
            since=since,
            tokenizer=options.tokenizer and _absolute(options.tokenizer, "bytes"),
            tokenizer_digest=tokenizer_digest(tokenizer.name_or_path),
            chat_template=str(tokenizer.chat_template) if options.chat_template else None,
            stops_at_end_of_turn=self.stops_at_end_of_turn,
        )
        self.record["texts"] = [each for each in self.record.get("texts", ()) if each["since"] < since]
        self.record["texts"].append(text._asdict())
        self.record |= {"model": _absolute(options.model, PRESET), "export_dtype": options.export_dtype}
        self.record["revisions"] = self.record.get("revisions", {}) | self._inputs.model.revisions
        if weights := self._inputs.model.weights:
            self.record["config_digest"] = config_digest(weights.folder)

    def _write(self) -> None:
        try:
            if self._leads:
                durable.write_text(self.folder / RECORD, json.dumps(self.record, indent=1))
        except OSError as error:
            raise UserError(f"{self.folder / RECORD} could not be written. {error}") from error

    def _check_steps_left(self, steps_done: int) -> None:
        if self.has_new_data and self._options.new_data and steps_done >= self._options.steps:
            raise UserError(f"{self.folder} has made all {steps_done} steps. Raise --steps to train on the new data.")


def _absolute(name: str, built_in: str) -> str:
    """Make a folder's path absolute. A hub name, and the name of what is built in, stay as they are."""
    return str(Path(name).absolute()) if name != built_in and Path(name).exists() else name


def _rounded(number: float) -> str:
    return f"{number:,.0f}" if number >= 100 else f"{number:.3g}"


def _settings(options: TrainOptions, inputs: Inputs, batch_size: int, model_digest: str) -> dict[str, object]:
    """Collect the settings that decide a run's result, for `run.json`. The mesh and the inputs' paths do not."""
    plain = ("packing", "seed", "base_steps", "dense_steps", "stage", "warmup", "weight_decay", "clip")
    adam = ("adam_beta1", "adam_beta2", "adam_epsilon")
    lora = lora_config(options.lora_rank, options.lora_alpha, options.lora_targets)
    # Exact shares, so that 3,1 and 0.75,0.25 are the same setting.
    shares = inputs.sequences.shares if isinstance(inputs.sequences, MixedSequences) else ()
    return {
        MODEL_DIGEST: model_digest,
        TOKENS_DIGEST: inputs.digest,
        "--data-weights": ",".join(map(str, shares)) or None,
        "--extend-context": options.extend_context,
        "--original-context": options.original_context,
        "--schedule": options.schedule,
        "--decay": options.decay_share if options.schedule == Schedule.WSD else None,
        "--batch-size times --accumulate": batch_size * options.accumulate,
        "--base-lr": peak_rate(options, Stage.BASE),
        "--dense-lr": peak_rate(options, Stage.DENSE),
        "--indexer-warmup": options.indexer_warmup,
        "--router-loss-weight": options.router_loss_weight or None,
        "--router-loss-per-layer": options.router_loss_per_layer or None,
        "--prediction-loss-weight": options.prediction_loss_weight or None,
        "--routing-bias-rate": options.routing_bias_rate or None,
        "--lora-rank": options.lora_rank,
        "--lora-alpha": lora and lora.lora_alpha,
        "--lora-targets": lora and target_names(options.lora_targets),
        "--lr": peak_rate(options, Stage.SPARSE),
        "--seq-len": inputs.seq_len,
        **{f"--{name.replace('_', '-')}": getattr(options, name) for name in (*plain, *adam, "indexer_loss_weight")},
    }
