"""The flags of `longshard convert`, and what it prints."""

import shlex
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from ..errors import one_message
from ..flags import ConfigFlag
from ..launch.rank import ending_on_sigterm, importing
from ..paths import check_empty_output, check_model, expand_home

EXAMPLE = "Example: longshard convert --model HuggingFaceTB/SmolLM2-135M --output sparse --topk 256 --block-size 16"

_INDEXERS = "Indexers"


def convert(
    model: Annotated[str, Option(help="The dense model's folder or hub name.", metavar="NAME")],
    output: Annotated[Path, Option(help="The folder to write. It must be new or empty.", metavar="FOLDER")],
    config: ConfigFlag = None,
    topk: Annotated[
        int,
        Option(min=1, max=2**20, help="The number of keys that each query attends to.", rich_help_panel=_INDEXERS),
    ] = 2048,
    block_size: Annotated[
        int | None,
        Option(
            min=1,
            max=2**19,
            help="Let each key head select whole blocks of so many keys, which servers can run. It must divide --topk.",
            show_default="single keys, for all heads together",
            rich_help_panel=_INDEXERS,
        ),
    ] = None,
    index_heads: Annotated[
        int | None,
        Option(
            min=1,
            max=1024,
            help="The number of query heads in each indexer.",
            show_default="4 or a quarter of attention's; 32 for latent attention, 4 for pools, blocks' key heads",
            rich_help_panel=_INDEXERS,
        ),
    ] = None,
    index_dim: Annotated[
        int | None,
        Option(
            min=2,
            max=1024,
            help="The dimension of an indexer's heads.",
            show_default="attention's, and for single keys at most 128; 128 for latent attention and pools",
            rich_help_panel=_INDEXERS,
        ),
    ] = None,
    seed: Annotated[
        int,
        Option(
            min=0,
            max=2**32 - 1,
            help="The seed of the random part of the indexers' first weights.",
            rich_help_panel=_INDEXERS,
        ),
    ] = 0,
) -> None:
    """Add indexers to a dense model, so that it can be trained with sparse attention."""
    source, output = expand_home(model), Path(expand_home(output))
    with one_message():
        check_model(source)
        check_empty_output(output)
        with importing():
            from longshard import models
            from longshard.models.internal import converted_config, longest_document
            from longshard.models.serving import serving_report

        typer.echo(serving_report(converted_config(source, topk, block_size, index_heads, index_dim)))
        with ending_on_sigterm():  # which raises an exception, so that the unfinished folder is deleted
            result = models.convert(
                source,
                output,
                topk=topk,
                block_size=block_size,
                index_heads=index_heads,
                index_dim=index_dim,
                seed=seed,
            )
    sizes = (spec := models.spec_of(result)).sizes(result)
    elsewhere = "Other programs do not read its indexer/ folder, and run it with dense attention.\n"
    indexers = sum(layer.indexer is not None for layer in spec.layers(models.build_on_meta(result)))
    typer.echo(
        f"The converted model is in {output}: a {result.model_type} with {indexers} indexers of "
        f"{sizes.index_heads} x {sizes.index_dim}, and {sizes.selection}.\n"
        f"{elsewhere if spec.stores_indexers_apart else ''}"
        "Warm the indexers up before you rely on them, on sequences several times longer than top-k:\n"
        f"  longshard train --model {shlex.quote(str(output))} --data DATA --output RUN "
        f"--seq-len {min(8 * sizes.topk, longest_document(result))} --dense-steps 100 --steps 200"
    )
