"""A training run, from the step where it stands to its end: the stages, the log, the checkpoints and the export."""

import signal
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from longshard.collectives import agree, failing_together, gather_objects
from longshard.data import DataError
from longshard.dtensor import UserError, join_dims
from longshard.kernels import backend_choices
from longshard.storage import check_shared
from longshard.train import Checkpoints, export_adapter, export_pretrained, parallel_state, set_stage
from longshard.train.internal import adapted_layers, check_finite

from ..launch.rank import Launcher
from ..notices import cost_line, saying_what_compiles
from ..placement import export_dtype, join_mesh
from ..retrieval import contenders, make_probes, score_probes
from .display import Display, Sample
from .earlier_run import read_inputs, with_indexer_warmup, with_packing, with_router_loss
from .inputs import Inputs, check_model_suits
from .metrics import Metrics
from .options import TrainOptions
from .output import Output, identify_model
from .profiling import profiling
from .record import TOKENS_DIGEST
from .schedule import kept_steps, phases, warms_up_added_indexers
from .stored_config import store_config
from .throughput import Throughput
from .trackers import Ending
from .trainer import Trainer

STOPPED = 128 + signal.SIGTERM
"""The exit code of a run that saved and stopped before its end."""
_SECONDS_FOR_A_SAVE = 5
"""How long a rank that has crashed waits for the checkpoint under way."""


class Prepared(NamedTuple):
    """All that a run reads before its ranks join the mesh."""

    options: TrainOptions
    """The options, with the defaults that depend on the model or on an earlier start filled in."""
    inputs: Inputs
    model_digest: str | None
    """`None` if the ranks have yet to compute it. Under torchrun, they share that work."""


def prepare(options: TrainOptions, ranks: int | None) -> Prepared:
    """Read and check the inputs. If `ranks` are still to be forked, also check that `--output` suits this run."""
    if problem := options.tracker_problem():
        raise UserError(problem)
    options = with_packing(options)
    inputs, digest = read_inputs(options), None
    options = with_router_loss(with_indexer_warmup(options, inputs), inputs)
    check_model_suits(options, inputs.model)
    if ranks:
        digest = identify_model(options, inputs)
        Output(options, inputs, ranks // options.cp, digest)
    return Prepared(options, inputs, digest)


def work(options: TrainOptions, prepared: Prepared, launcher: Launcher) -> int:
    """Run the training on this rank, and return its exit code."""
    mesh = join_mesh(options, launcher)
    # Under torchrun, each rank has read its own clock.
    if (date := gather_objects(join_dims(mesh).get_group(), prepared.inputs.date)[0]) != prepared.inputs.date:
        prepared = prepared._replace(inputs=Inputs.read(prepared.options, date, prepared.inputs.model.revisions))
    agree(join_dims(mesh).get_group(), {TOKENS_DIGEST: prepared.inputs.digest})
    finished = Run(prepared, mesh, launcher.stop_requested).complete()
    dist.destroy_process_group()
    return 0 if finished else STOPPED


@dataclass
class Progress:
    """What a checkpoint holds besides tensors. The schedule is a function of `step`."""

    step: int = 0
    stage: str | None = None
    sequences: int = 0
    """The position in the stream of packed sequences."""
    samples: list[Sample] = field(default_factory=list)

    def notes(self) -> dict[str, object]:
        """Return the notes that a checkpoint stores beside its step."""
        return {"stage": self.stage, "sequences": self.sequences, "samples": self.samples}


class Run:
    """One rank's part in a run."""

    def __init__(self, prepared: Prepared, mesh: DeviceMesh, stop_requested: Callable[[], bool]) -> None:
        options, inputs, digest = prepared
        self._options, self._inputs, self._mesh, self._stop_requested = options, inputs, mesh, stop_requested
        self._group = join_dims(mesh).get_group()
        self._is_first = self._group.rank() == 0
        self._display = Display(options.steps, quiet=not self._is_first)
        digest = digest or identify_model(options, inputs, self._group)
        with failing_together(self._group):
            self._output = Output(options, inputs, mesh.size() // options.cp, digest, leads=self._is_first)
        self._metrics: Metrics | None = None
        self._backends_reported = 0

    def complete(self) -> bool:
        """Train and export. Returns `False` if the run was asked to stop before its end, and has saved."""
        output, ending = self._output, Ending.FAILED
        with saying_what_compiles(self._display.say), ExitStack() as stack:
            with failing_together(self._group):
                if self._is_first:
                    stack.enter_context(output.lock())
            stack.callback(lambda: self._metrics.close(ending) if self._metrics else None)
            check_shared(self._group, output.folder)  # now, and not only at the first save
            with failing_together(self._group):
                output.read()  # another command may have written to the folder before it was locked
                is_intact = self._is_first and output.is_finished()
            was_finished = any(agree(self._group, {}, [is_intact])[0])
            if not was_finished and not self._train_and_export():
                ending = Ending.STOPPED
                return False
            if was_finished and output.lacks_evaluation:
                self._evaluate_export()
            ending = Ending.FINISHED
        subject = "This run is finished. Its result" if was_finished else f"The trained {output.result.name}"
        self._display.say(f"{subject} is in {output.result}")
        return True

    def _train_and_export(self) -> bool:
        """Make the steps that are left, and export. Returns `False` if the run was asked to stop instead."""
        output, config = self._output, self._inputs.model.config
        throughput = Throughput(self._options, config, self._mesh.size()) if self._is_first else None
        trainer = Trainer(self._options, self._inputs, self._mesh, output)
        progress = self._resume(trainer.checkpoints)
        epoch_notes = output.epoch_notes(progress.step, progress.sequences)
        self._display.say("\n".join([*self._inputs.notes, *epoch_notes, *output.token_notes()]))
        has_steps_left = progress.step < self._options.steps
        with self._keeping_the_save(trainer.checkpoints), self._display:
            if not self._train(trainer, progress, throughput):
                return False
        if output.lacks_evaluation and not has_steps_left:
            self._evaluate_end(trainer)
        self._display.recall(progress.samples, self._inputs.model.sizes.topk)
        is_saved = self._finish_save(trainer.checkpoints)
        self._export(trainer)
        self._show_retrieval(trainer)
        if not is_saved:
            raise UserError(
                f"The trained {output.result.name} is in {output.result}, but the last step has no checkpoint, so this "
                "run cannot be made longer."
            )
        return True

    def _show_retrieval(self, trainer: Trainer) -> None:
        """Test added indexers that this run has warmed up. It comes after the export, so a failure loses nothing."""
        options, model = self._options, self._inputs.model
        if not (options.retrieval and warms_up_added_indexers(options, model.config)):
            return
        text, chat = next(iter(self._inputs.corpora.values())), bool(model.tokenizer.chat_template)
        try:
            probes = make_probes(
                text, model, [self._inputs.seq_len], 1, chat=chat, variables=options.chat_template_kwargs
            )
        except (DataError, UserError) as error:
            self._display.say(f"Retrieval is not tested. {error}")
            return
        answers = score_probes(trainer.model, self._mesh, probes, contenders([model.sizes.topk]))
        self._display.retrieval(answers, self._inputs.seq_len)

    def _evaluate_export(self) -> None:
        """Evaluate a finished run's export on held-out data that is new to it."""
        trainer = Trainer(self._options, self._inputs, self._mesh, self._output)
        trainer.load_result(self._output)
        self._begin(self._options.steps)
        self._evaluate_end(trainer)
        self._end()

    @contextmanager
    def _keeping_the_save(self, checkpoints: Checkpoints) -> Iterator[None]:
        """Let the checkpoint under way finish if a later step fails."""
        try:
            yield
        except UserError:  # every rank raises these, so all wait
            self._finish_save(checkpoints)
            raise
        except Exception:  # the others may be gone
            deadline = time.monotonic() + _SECONDS_FOR_A_SAVE
            while checkpoints.saving and time.monotonic() < deadline:
                time.sleep(0.05)
            raise

    def _resume(self, checkpoints: Checkpoints) -> Progress:
        output = self._output
        step, notes = checkpoints.resume(report=self._display.say)
        with failing_together(self._group):
            output.check_descends(step)
        if step:
            self._display.say(f"Resuming after step {step}, from {output.checkpoints}")
        elif output.was_exported:
            self._display.say(f"{output.result} is damaged or gone, and there is no checkpoint. The run starts again.")
        self._begin(step)
        if output.grown and output.grown.step == step:
            self._display.say(
                "--steps has grown, so the learning rate goes on from where it was, on a longer schedule."
            )
        if step and step == output.record["data_since"]:
            self._display.say("The data is new, so it starts from its beginning.")
            notes["sequences"] = 0
        return Progress(step, **notes)

    def _begin(self, steps_done: int) -> None:
        with failing_together(self._group):
            self._output.begin(steps_done)
            if self._is_first:
                # The default batch size depends on the number of ranks, which may differ when the run is repeated.
                options = replace(self._options, batch_size=self._output.batch_size)
                has_changed = bool(self._output.grown or self._output.record["data_since"])
                store_config(options, self._display.say, has_changed=has_changed)
                self._metrics = Metrics(options, steps_done, self._display.say)

    def _end(self) -> None:
        with failing_together(self._group):
            if self._metrics:
                self._metrics.flush()
                self._output.note_end()

    def _evaluate_end(self, trainer: Trainer) -> None:
        """Evaluate a run that had made its last step before it was given this held-out data."""
        assert self._inputs.held_out
        set_stage(trainer.model, phases(self._options)[-1].stage)
        step, results = self._options.steps, trainer.evaluate(self._inputs.held_out)
        self._display.held_out(step, results)
        if self._metrics:
            self._metrics.add({"step": step, **results})

    def _train(self, trainer: Trainer, progress: Progress, throughput: Throughput | None) -> bool:
        options = self._options
        recall = options.recall and self._inputs.model.sizes.topk
        for phase in phases(options, self._output.grown):
            set_stage(trainer.model, phase.stage)
            if recall and progress.step == 0:
                progress.samples.append(trainer.sample("start"))
            for step in range(max(phase.steps.start, progress.step + 1), phase.steps.stop):
                numbers = range(progress.sequences, progress.sequences + self._output.batch_size * options.accumulate)
                with profiling(options, step, self._mesh.device_type, self._display.say):
                    metrics = trainer.step(phase, step, numbers.start)
                progress.step, progress.stage, progress.sequences = step, phase.stage.value, numbers.stop
                if throughput:
                    metrics = throughput.measure(metrics, self._inputs.sequences.document_lengths(numbers))
                if self._inputs.held_out and options.evaluates_after(step):
                    metrics = metrics._replace(**trainer.evaluate(self._inputs.held_out))  # type: ignore[arg-type]
                self._display.step(metrics)
                self._report_backends()
                if recall and step == phase.steps[-1]:
                    progress.samples.append(trainer.sample(f"after {phase.stage}, step {step}"))
                if self._metrics:
                    self._metrics.add(metrics.measured())
                if not self._after_step(trainer.checkpoints, progress):
                    return False
        return True

    def _after_step(self, checkpoints: Checkpoints, progress: Progress) -> bool:
        """Save a checkpoint if one is due, or if a rank was asked to stop. Returns whether to go on."""
        step, every = progress.step, self._options.save_every
        is_kept = step in kept_steps(self._options, self._inputs.model.config)
        # A signal reaches each rank at its own moment, and so does the end of a save.
        stops, saving = agree(self._group, {}, [self._stop_requested(), checkpoints.saving])
        stop, due = any(stops), every > 0 and (step % every == 0 or is_kept)
        if stop or due or not any(saving):
            self._finish_save(checkpoints)
        if self._metrics and (stop or due):
            self._metrics.flush()
        if stop or due:
            checkpoints.save(step, progress.notes(), wait=stop)
        if stop:
            self._display.say(f"Saved step {step} and stopped. The same command resumes the run.")
        return not stop

    def _report_backends(self) -> None:
        """Say which kernels run, because on an accelerator the portable ones are many times slower than its own."""
        choices = backend_choices() if self._mesh.device_type != "cpu" else []
        for choice in choices[self._backends_reported :]:
            self._display.say(f"{choice.operator} runs on {choice.backend}: {choice.reason}")
        self._backends_reported = len(choices)

    def _finish_save(self, checkpoints: Checkpoints) -> bool:
        """Wait for the checkpoint under way. Returns `False` if there was one, and it failed."""
        try:
            checkpoints.wait()
        except OSError as error:
            self._display.say(f"Warning: {error}")
            return False
        return True

    def _export(self, trainer: Trainer) -> None:
        with failing_together(self._group):
            check_finite(trainer.model)
        output, model = self._output, trainer.model
        chats = output.stops_at_end_of_turn
        shared: dict[str, Any] = {"tokenizer": self._inputs.model.tokenizer, "stop_at_end_of_turn": chats}
        if self._options.lora_rank:
            export_adapter(model, output.adapter, overwrite=True, **shared)
            absorbed = parallel_state(model).spec.weight_only_modules
            if not output.wants_model and any(name.endswith(absorbed) for name, _ in adapted_layers(model)):
                self._display.say(f"vLLM ignores an adapter on {', '.join(absorbed)}. To serve it there, add --merge.")
        if output.wants_model:
            source = self._inputs.model.weights.folder if self._inputs.model.weights else ""
            shared |= {
                "dtype": export_dtype(self._options.export_dtype),
                "stochastic_rounding": self._options.stochastic_rounding,
            }
            with warnings.catch_warnings():  # each rank would repeat the line below
                warnings.filterwarnings("ignore", r"\d+% of the weights are quantized")
                cost = export_pretrained(model, output.model, source=source, overwrite=True, **shared)
            if cost:
                self._display.say(cost_line(cost))
        self._end()
