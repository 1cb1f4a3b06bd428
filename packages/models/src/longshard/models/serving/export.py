"""`export_for_serving`: write a sparse model for one program, check it, and publish it."""

import copy
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from safetensors.torch import save_file
from torch import Tensor

from longshard.dtensor import UserError
from longshard.storage import DTYPES, Item, atomic_folder, model_files, write_model_weights

from ..configs.reading import build_on_meta, read_config
from ..converting import folders
from ..files.stored_tensors import check_weights, stored_tensors
from ..files.weight_files import WeightFiles
from ..registry import check_modules
from .card import REFERENCE, write_card
from .checking import Comparison, earlier_keys_winning, probe_tokens
from .choice import check_servable, target_of
from .streaming import streamed_logits
from .target import Target
from .weights import Weights, laid_out, read_weights

_REPLACED_FILES = (model_files.CONFIG, "README.md", "README.longshard.md")
_REFERENCE_ROWS = 16


def export_for_serving(
    model: str | Path, output: str | Path, *, program: str, dtype: torch.dtype = torch.bfloat16, check: bool = True
) -> None:
    """Write a sparse model as a folder that another program runs with its sparsity, and without longshard.

    A grouped-query model that selects blocks becomes a MiniMax-M3 that computes the same. A converted hybrid becomes
    a `qwen4_exp`. The other types keep their weights.

    The tokenizer, the generation settings and the licence are copied, and a card says how to run the result.
    The weights are streamed, and the folder gets its `config.json` only when it is complete and checked.

    Args:
        model: The folder or hub name of a model with indexers, such as an export or a result of `convert`.
        output: The folder to write. It must be new or empty.
        program: "transformers", "vllm", "sglang" or "mlx".
        dtype: `torch.bfloat16` or `torch.float32`. Quantized weights are dequantized to it.
        check: Whether to run the model beyond top-k on the CPU, one layer at a time. That gives the reference logits,
            and shows that rewritten weights compute the same.

    Raises:
        UserError: If the program would run the model wrongly or not at all, the weights do not match their config,
            `output` is not empty, or the check fails. Nothing is left in `output` then.
    """
    output = Path(output).expanduser().resolve()
    folders.check_unused(output)
    check_servable(read_config(model), program)
    with atomic_folder(output, in_place=output.exists()) as staging:
        write_for_serving(model, staging, program=program, dtype=dtype, check=check)


def write_for_serving(model: str | Path, folder: Path, *, program: str, dtype: torch.dtype, check: bool) -> None:
    """Do the work of `export_for_serving` in a staging folder, which the caller publishes."""
    if dtype not in (torch.bfloat16, torch.float32):
        raise UserError(f"A model is exported for serving in torch.bfloat16 or torch.float32, not in {dtype}.")
    check_servable(config := read_config(model), program)
    target, trained = target_of(config, program), build_on_meta(copy.deepcopy(config))
    check_modules(trained, config)
    check_weights(trained, source := WeightFiles(model))
    stock = build_on_meta(target.stock_config())

    beside = {name: file for name, file in folders.other_files(model).items() if str(name) not in _REPLACED_FILES}
    if source.multimodal and not target.carried(source):  # a text model has no use for the processor
        beside = {name: file for name, file in beside.items() if not name.match("*processor_config.json")}
    folders.copy_files(beside, folder)
    target.write_config(stock, source, folder, dtype)
    weights = read_weights(trained, source, stored_tensors(trained, source.entries), dtype)
    carried = [_as_stored(source, key, dtype) for key in target.carried(source)]
    write_model_weights(folder, laid_out(target.rewrite(weights), target.layout(stock, source)) + carried)

    error = None
    if check:
        ids = probe_tokens(target.sizes)
        if target.rewrites:
            logits, error = _compared_logits(target, source, weights, folder, ids, dtype)
        else:
            logits = streamed_logits(trained, weights, ids, _REFERENCE_ROWS)
        if not logits.isfinite().all():
            raise UserError(f"The logits of {model} are not finite, so its weights are damaged. Nothing was written.")
        (folder / REFERENCE).parent.mkdir()
        save_file({"input_ids": ids, "logits": logits}, folder / REFERENCE)
    write_card(target, source.folder, folder, is_checked=check, error=error)


def _as_stored(source: WeightFiles, key: str, dtype: torch.dtype) -> Item:
    entry = source.entries[key]
    return Item(key, entry.shape, dtype if source.is_quantized(key) else DTYPES[entry.dtype], partial(source.read, key))


def _compared_logits(
    target: Target, source: WeightFiles, weights: Weights, folder: Path, ids: Tensor, dtype: torch.dtype
) -> tuple[Tensor, float]:
    """Run the trained model and the files in `folder`. Returns the first one's logits, and their largest difference."""
    trained, stock = build_on_meta(copy.deepcopy(target.config)), build_on_meta(read_config(folder))
    written = read_weights(stock, WeightFiles(folder), target.layout(stock, source), dtype)
    with TemporaryDirectory(dir=folder) as scratch:
        comparison = Comparison(target.sizes, dtype, target.stream_scale, Path(scratch))
        comparison.record(trained)
        logits = streamed_logits(trained, weights, ids, _REFERENCE_ROWS)
        comparison.follow(stock)
        with earlier_keys_winning(stock):
            comparison.compare("the head", streamed_logits(stock, written, ids, _REFERENCE_ROWS), logits)
    return logits, comparison.largest_error
