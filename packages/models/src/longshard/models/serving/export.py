"""`export_for_serving`: write a sparse model for one program, check it, and publish it."""

import copy
from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from safetensors.torch import save_file
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel

from longshard.dtensor import UserError
from longshard.storage import Item, QuantizationCost, Quantizer, atomic_folder, model_files, write_model_weights

from ..configs.reading import build_on_meta, read_config
from ..converting import folders
from ..exporting import QuantizedFormat, choose_quantization, quantized_format
from ..files.stored_tensors import StoredTensor, check_weights, stored_tensors, with_experts_apart
from ..files.weight_files import WeightFiles
from ..registry import check_modules
from .card import REFERENCE, write_card
from .checking import Comparison, earlier_keys_winning, probe_tokens
from .choice import check_servable, target_of
from .streaming import streamed_logits
from .target import Target
from .weights import Read, Weights, laid_out, read_weights

_REPLACED_FILES = (model_files.CONFIG, "README.md", "README.longshard.md")
_REFERENCE_ROWS = 16


def export_for_serving(
    model: str | Path,
    output: str | Path,
    *,
    program: str,
    dtype: torch.dtype | QuantizedFormat = torch.bfloat16,
    check: bool = True,
) -> QuantizationCost | None:
    """Write a sparse model as a folder that another program runs with its sparsity, and without longshard.

    A grouped-query model that selects blocks becomes a MiniMax-M3 that computes the same. A converted hybrid becomes
    a `qwen4_exp`. The other types keep their weights.

    The tokenizer, the generation settings and the licence are copied, and a card says how to run the result.
    The weights are streamed, and the folder gets its `config.json` only when it is complete and checked.

    Args:
        model: The folder or hub name of a model with indexers, such as an export or a result of `convert`.
        output: The folder to write. It must be new or empty.
        program: "transformers", "vllm", "sglang" or "mlx".
        dtype: `torch.bfloat16` or `torch.float32`, to which quantized weights are upcast. Or "fp8" or "source", as for
            `longshard.train.export_pretrained`.
        check: Whether to run the model beyond top-k on the CPU, one layer at a time. That gives the reference logits,
            and shows that rewritten weights compute the same.

    Returns:
        What quantizing has cost, if the result is quantized.

    Raises:
        UserError: If the program would run the model wrongly or not at all, the weights do not match their config,
            `output` is not empty, or the check fails. Nothing is left in `output` then.
    """
    output = Path(output).expanduser().resolve()
    folders.check_unused(output)
    check_servable(read_config(model), program)
    with atomic_folder(output, in_place=output.exists()) as staging:
        return write_for_serving(model, staging, program=program, dtype=dtype, check=check)


def check_dtype(config: PreTrainedConfig, program: str, dtype: torch.dtype | QuantizedFormat) -> None:
    """Raise `UserError` unless a model that the program runs can be written for it in this dtype."""
    if (wanted := quantized_format(dtype)) is None and dtype not in (torch.bfloat16, torch.float32):
        raise UserError(
            f'A model is exported for serving in torch.bfloat16, torch.float32, "fp8" or "source", not in {dtype}.'
        )
    if wanted and program == "mlx":
        raise UserError("mlx-lm has quantized formats of its own. Export in bf16, and quantize with mlx_lm.convert.")
    if wanted == "source" and target_of(config, program).rewrites:
        raise UserError(
            "This model's weights are rewritten for serving, so they cannot stay as they are. Choose fp8 or bf16."
        )


def write_for_serving(
    model: str | Path, folder: Path, *, program: str, dtype: torch.dtype | QuantizedFormat, check: bool
) -> QuantizationCost | None:
    """Do the work of `export_for_serving` in a staging folder, which the caller publishes."""
    check_servable(config := read_config(model), program)
    check_dtype(config, program, dtype)
    wanted = quantized_format(dtype)
    plain = dtype if isinstance(dtype, torch.dtype) and not wanted else torch.bfloat16
    target, trained = target_of(config, program), build_on_meta(copy.deepcopy(config))
    check_modules(trained, config)
    check_weights(trained, source := WeightFiles(model))
    stock = build_on_meta(target.stock_config())

    beside = {name: file for name, file in folders.other_files(model).items() if str(name) not in _REPLACED_FILES}
    if source.multimodal and not target.carried(source):  # a text model has no use for the processor
        beside = {name: file for name, file in beside.items() if not name.match("*processor_config.json")}
    folders.copy_files(beside, folder)
    target.write_config(stock, source, folder, plain)
    layout = target.layout(stock, source.multimodal)
    if wanted == "fp8" and (target.rewrites or not source.scalings):
        layout = with_experts_apart(stock, layout, source.multimodal)
    # What is to be quantized is not rounded to bf16 first.
    weights = read_weights(trained, source.read, stored_tensors(trained, source.entries), plain, rounded=not wanted)
    items = laid_out(target.rewrite(weights), layout) + [source.item(key, plain) for key in target.carried(source)]
    if wanted:
        cost = _write_quantized(folder, items, wanted, stock, layout, None if target.rewrites else source)
    else:
        cost = None
        write_model_weights(folder, items)

    error = None
    if check:
        ids = probe_tokens(target.sizes)
        stock = build_on_meta(read_config(folder))
        written = read_weights(stock, WeightFiles(folder).read, layout, plain, rounded=not wanted)
        if target.rewrites:  # it is compared before quantizing, whose error would hide a fault
            logits, error = _compared_logits(
                target, weights, target.rewrite(weights) if wanted else written, folder, ids, plain
            )
        if wanted or not target.rewrites:
            logits = streamed_logits(stock, written, ids, _REFERENCE_ROWS)
        if not logits.isfinite().all():
            raise UserError(f"The logits of {model} are not finite, so its weights are damaged. Nothing was written.")
        (folder / REFERENCE).parent.mkdir()
        save_file({"input_ids": ids, "logits": logits}, folder / REFERENCE)
    write_card(target, source.folder, folder, is_checked=check, error=error, cost=cost)
    return cost


def served_items(
    config: PreTrainedConfig,
    program: str,
    dtype: torch.dtype,
    source: WeightFiles | None,
    exported: Mapping[str, Item],
    read: Read,
) -> list[Item]:
    """List what `write_for_serving` would write for an export of these items, which `read` reads.

    `source` has the parts that the export carries over. The results read in the same order in every process.
    """
    check_servable(config, program)
    check_dtype(config, program, dtype)
    target, trained = target_of(config, program), build_on_meta(copy.deepcopy(config))
    layout = target.layout(build_on_meta(target.stock_config()), source.multimodal if source else None)
    items = laid_out(target.rewrite(read_weights(trained, read, stored_tensors(trained, exported), dtype)), layout)
    return items + [exported[key] for key in (target.carried(source) if source else ()) if key in exported]


def _write_quantized(
    folder: Path,
    items: list[Item],
    wanted: QuantizedFormat,
    stock: PreTrainedModel,
    layout: list[StoredTensor],
    source: WeightFiles | None,
) -> QuantizationCost | None:
    shapes, names = {each.key: each.shape for each in items}, {each.key: each.name for each in layout}
    if source and not source.scalings.keys() <= shapes.keys():  # the program reads other keys
        source = None
    quantization = choose_quantization(wanted, stock, shapes, names, source)
    quantizer = Quantizer(quantization.scalings, source, powers_of_two=quantization.has_powers_of_two)
    write_model_weights(folder, quantizer.quantized(items, keep_dtypes=quantization.follows_source))
    quantization.write(folder)
    return quantizer.cost()


def _compared_logits(
    target: Target, weights: Weights, written: Weights, folder: Path, ids: Tensor, dtype: torch.dtype
) -> tuple[Tensor, float]:
    """Run the trained and the stock model. Returns the first one's logits, and their largest difference."""
    trained, stock = build_on_meta(copy.deepcopy(target.config)), build_on_meta(read_config(folder))
    with TemporaryDirectory(dir=folder) as scratch:
        comparison = Comparison(target.sizes, dtype, target.stream_scale, Path(scratch))
        comparison.record(trained)
        logits = streamed_logits(trained, weights, ids, _REFERENCE_ROWS)
        comparison.follow(stock)
        with earlier_keys_winning(stock):
            comparison.compare("the head", streamed_logits(stock, written, ids, _REFERENCE_ROWS), logits)
    return logits, comparison.largest_error
