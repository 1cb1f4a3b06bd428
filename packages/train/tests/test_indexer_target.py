"""The indexer's target has the window and the sink in each head's denominator. Other trainers have left them out."""

from unittest import mock

import torch

from longshard.dsa.attention import windowed
from longshard.dsa.attention.windowed import WINDOW, WindowedQueries
from longshard.dtensor import init_mesh
from longshard.train import parallelize, set_stage, shard_batch
from tests.support.compare import relative_error
from tests.support.hf_models import one_process, packed, random_documents, tiny_model
from tests.support.ranks import on_ranks


def without_the_window(queries, key_ranges):
    key_ranges = key_ranges.clone()
    key_ranges[:, WINDOW] = key_ranges[:, WINDOW][:, :1].clone()
    return queries, key_ranges


def without_the_sink(queries, key_ranges):
    return queries._replace(sinks=torch.full_like(queries.sinks, -1e3)), key_ranges


def target_from(change):
    """Give the indexer's loss the statistics of attention on changed inputs. The layer's output stays as it is."""
    loss = WindowedQueries.indexer_loss

    def planted(queries, keys, indices, key_ranges, _stats, index, **options):
        changed, changed_ranges = change(queries, key_ranges)
        with torch.no_grad():
            stats = changed.attend(keys, indices, changed_ranges, with_target=True)[1]
        return loss(queries, keys, indices, key_ranges, stats, index, **options)

    return mock.patch.object(WindowedQueries, "indexer_loss", planted)


@on_ranks(2)
def test_the_indexers_gradients_match_transformers_only_with_the_window_and_the_sink():
    mesh, model, documents = init_mesh(cp=2), tiny_model("deepseek_v4"), random_documents([37, 3, 5, 18])
    expected = {stage: one_process(model, documents, stage).gradients for stage in ("dense", "sparse")}
    parallelize(model, mesh, stage="dense")
    micro = shard_batch(packed(documents), mesh)

    def wrong_gradients(stage, change, tolerance):
        set_stage(model, stage)
        model.zero_grad()
        with target_from(change):
            model(**micro).loss.backward()
        found = {name: model.get_parameter(name).grad for name in expected[stage]}
        return {name for name in found if not relative_error(found[name], expected[stage][name]) <= tolerance}

    indexers = set(expected["dense"])
    assert len(indexers) == 12
    # The warm-up lists few entries for the sparse kernels, and takes the dense ones for many.
    for stage, windowed._QUERY_BYTES_AN_INDEX in [("sparse", 1), ("dense", 1), ("dense", 10**6)]:
        assert not wrong_gradients(stage, lambda *unchanged: unchanged, 1e-4), stage
        assert wrong_gradients(stage, without_the_window, 1e-2) == indexers, stage
        assert wrong_gradients(stage, without_the_sink, 1e-2) == indexers, stage
