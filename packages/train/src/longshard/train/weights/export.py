"""Write a sharded model as a Hugging Face folder. torch's own writer of such folders cannot split the fused experts."""

import warnings
from pathlib import Path

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from longshard.collectives import failing_together
from longshard.models.internal import (
    QuantizedFormat,
    copy_processor,
    copy_tokenizer,
    download_code,
    indexer_files,
    local_folder,
    write_config,
    write_generation_config,
    write_model_card,
    write_tokenizer,
)
from longshard.storage import (
    QuantizationCost,
    export_folder,
    model_files,
    write_together,
)

from ..lora.adding import adapter_of
from ..state import parallel_state
from .contents import contents_of, open_source, with_defaults
from .loading import expand_home
from .values import WeightValues


def export_pretrained(
    model: PreTrainedModel,
    folder: str | Path,
    *,
    tokenizer: PreTrainedTokenizerBase | None = None,
    dtype: torch.dtype | QuantizedFormat | None = None,
    source: str | Path | None = None,
    overwrite: bool = False,
    stop_at_end_of_turn: bool = True,
    stochastic_rounding: bool = False,
) -> QuantizationCost | None:
    """Write a parallelized model so that `from_pretrained` loads it. Every rank calls this, and writes a share.

    The config, the generation settings and the tokenizer files are the source's, changed only where the model now
    differs. An adapter is merged. The added indexers of a grouped-query model go into the subfolder `indexer/`.
    The text model of a multimodal `source` is written back into that model, whose other parts are copied.
    A model card says what was trained and how to load it, and the source's card and licence are kept.

    Args:
        model: A parallelized model.
        folder: Where to write; only the first rank's value is used. A rank that does not share the folder sends its
            rows to those that do. If the process is killed, the folder holds the old model, the new one, or no config.
        tokenizer: A tokenizer to save beside the model. Without one, a folder that has no tokenizer gets the source's.
        dtype: The dtype of the stored weights; by default, the one that they came in. The modules that stay in fp32 are
            never downcast. "fp8" quantizes the layers' matrices in blocks, as FP8 releases do. "source" gives every
            tensor the format that it has in `source`, also FP4. With either, what has not changed keeps its bytes.
        source: The model whose files, multi-token prediction layer and other modalities are carried over. The default
            is where `model` was loaded from. With `""`, only the config is carried over, if it is still there.
        overwrite: Whether to replace a model in `folder`. Its other files, and a card of yours, are left alone.
        stop_at_end_of_turn: Whether generation also stops on the tokens with which the chat template ends an answer.
        stochastic_rounding: Whether a changed weight is quantized to one of its two neighbours at random. That keeps a
            small update on average, where the nearest number would be the old one, but it adds noise.

    Returns:
        What quantizing has cost, if the export is quantized. If that includes over a tenth of the update, it warns too.

    Raises:
        UserError: On every rank, if the folder is not empty or not writable, `source` cannot be read, or the model
            cannot be stored in `dtype`.
    """
    dtype, source = with_defaults(model, dtype, source)
    cost = write_model(
        model,
        WeightValues.of(model),
        folder,
        tokenizer=tokenizer,
        dtype=dtype,
        source=source,
        overwrite=overwrite,
        add_stops=stop_at_end_of_turn,
        stage=parallel_state(model).stage,
        stochastic=stochastic_rounding,
    )
    if cost and cost.loses_update:
        warnings.warn(str(cost), stacklevel=2)
    return cost


def write_model(
    model: PreTrainedModel,
    values: WeightValues,
    folder: str | Path,
    *,
    tokenizer: PreTrainedTokenizerBase | None,
    dtype: torch.dtype | QuantizedFormat | None,
    source: str | Path,
    overwrite: bool,
    add_stops: bool,
    stage: str | None = None,
    stochastic: bool = False,
) -> QuantizationCost | None:
    """Do the work of `export_pretrained`, with the weights that `values` reads. The model need not be parallelized."""
    group, name = values.group, expand_home(source)
    with export_folder(group, folder, overwrite) as hidden:
        origin = open_source(model, values, source)
        contents = contents_of(model, values, origin, dtype, stochastic=stochastic)
        beside, is_multimodal = origin.folder if origin else None, bool(origin and origin.multimodal)
        with failing_together(group):
            if group.rank() == 0:
                download_code(name or model.name_or_path or "")
                config_source, predicts = beside or local_folder(model.name_or_path), contents.has_prediction_layer
                write_config(model, hidden, config_source, contents.dtype, predicts, is_multimodal=is_multimodal)
                if contents.quantization:
                    contents.quantization.write(hidden)
                if beside and is_multimodal:
                    copy_processor(beside, hidden)
                write_generation_config(model.config, hidden, beside, tokenizer if add_stops else None)
                if tokenizer is not None:
                    write_tokenizer(tokenizer, hidden)
                elif name and not model_files.has_tokenizer(folder):
                    copy_tokenizer(name, hidden)
        single_files = {indexer_files.WEIGHTS: contents.indexers} if contents.indexers else {}
        write_together(group, values.device, hidden, contents.items, single_files)
        cost = contents.quantizer.cost() if contents.quantizer else None
        with failing_together(group):  # last, because the user may write a card while the weights take their time
            if group.rank() == 0:
                rank = adapter[1].r if (adapter := adapter_of(model)) else None
                write_model_card(
                    model.config, hidden, Path(folder).expanduser(), beside, stage=stage, lora_rank=rank, cost=cost
                )
    return cost
