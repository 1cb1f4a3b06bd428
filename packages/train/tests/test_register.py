"""A model type that longshard does not know, added through `register` alone."""

import sys
from dataclasses import replace

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from longshard.dsa import GroupedQueries, Selector
from longshard.dtensor import UserError, init_mesh
from longshard.models import (
    GroupedAttention,
    LayerParts,
    ModulePaths,
    grouped_sizes,
    grouped_spec,
    register,
    registry,
    spec_of,
)
from longshard.train import export_pretrained, load_pretrained, parallelize, shard_batch, unshard
from tests.support.compare import assert_near, assert_same_gradients
from tests.support.hf_models import ADDED_BLOCKS, TOPK, one_process, packed, random_documents, tiny_model
from tests.support.ranks import on_ranks
from tests.support.stages import check_stages, use_chunks_of


class Olmo2Attention(GroupedAttention):
    """Its norms cover all heads together."""

    def query_heads(self):
        heads = super().query_heads()
        return self.module.q_norm(heads.flatten(2)).view_as(heads)

    def key_heads(self):
        heads = super().key_heads()
        return self.module.k_norm(heads.flatten(2)).view_as(heads)


# Its layers have their norms after attention and the MLP, not before.
OLMO2 = replace(grouped_spec("olmo2", Olmo2Attention, grouped_sizes), paths=ModulePaths(branch_starts=()))


@on_ranks(1)
def test_an_unknown_type_is_refused_with_a_pointer_to_register():
    with pytest.raises(UserError, match=r"not 'olmo2'.*register"):
        parallelize(tiny_model("olmo2", eos_token_id=1), init_mesh())


@on_ranks(2)
def test_a_registered_types_gradients_match_in_every_stage():
    register(OLMO2)
    use_chunks_of(7)  # which a layer without parts ignores
    for options in ({}, {"offload_activations": True}):
        check_stages(tiny_model("olmo2", eos_token_id=1), init_mesh(cp=2), random_documents([29, 4, 17]), **options)


class Olmo2Parts(LayerParts):
    def before(self, hidden):
        return [hidden]

    def after(self, hidden, mixed, carried, arguments):
        hidden = hidden + self.layer.post_attention_layernorm(mixed)
        return hidden + self.layer.post_feedforward_layernorm(self.layer.mlp(hidden))


@on_ranks(2)
def test_a_registered_type_with_parts_of_its_own_runs_in_chunks():
    register(replace(OLMO2, layer_parts={"Olmo2DecoderLayer": Olmo2Parts}))
    use_chunks_of(7)
    mesh, model, documents = init_mesh(cp=2), tiny_model("olmo2", eos_token_id=1), random_documents([29, 4, 17])
    expected, tokens = one_process(model, documents, "sparse"), set()
    mlp = parallelize(model, mesh, activation_checkpointing=True).model.layers[0].mlp
    mlp.forward = lambda hidden: (tokens.add(hidden.shape[1]), type(mlp).forward(mlp, hidden))[1]
    model(**shard_batch(packed(documents), mesh)).loss.backward()
    assert tokens == {7, 4}
    assert_same_gradients(model, expected.gradients)


@on_ranks(1)
def test_a_layer_whose_forward_other_code_has_replaced_keeps_it():
    use_chunks_of(7)
    model = tiny_model("glm_moe_dsa")
    own = type(model.model.layers[0]).forward

    def forward(layer, hidden, position_embeddings, **kwargs):
        cos, sin = position_embeddings
        output, indices = own(layer, hidden, position_embeddings=(cos, -sin), **kwargs)
        return output.tanh(), indices

    type(model.model.layers[0]).forward = forward
    with pytest.warns(UserWarning, match="layer_parts"):
        check_stages(model, init_mesh(), random_documents([29]), ["sparse"], activation_checkpointing=True)


@on_ranks(1)
def test_a_spec_that_would_ignore_a_sliding_window_is_refused():
    registry._SPECS["mistral"] = replace(registry._SPECS["mistral"], key_pattern=lambda _: None)
    with pytest.raises(UserError, match="has a sliding window"):
        parallelize(tiny_model("mistral", sliding_window=4), init_mesh())


class RecentKeys(Selector):
    def select(self, index, key_ranges):
        start, end = key_ranges.to(index.key.device)[..., None, :].chunk(2, -1)
        rows = torch.maximum(start, end - self.topk) + torch.arange(self.topk, device=end.device)
        return rows.masked_fill(rows >= end, -1).int().expand(len(index.key), -1, -1, -1)


@on_ranks(2)
def test_a_selector_of_ones_own_is_a_sliding_window_in_training():
    use_chunks_of(7)
    mesh, documents = init_mesh(cp=2), random_documents([29, 4, 17])
    expected = one_process(tiny_model("mistral", sliding_window=TOPK), documents, "sparse")
    register(replace(spec_of(tiny_model("mistral").config), selector=RecentKeys), overwrite=True)
    model = parallelize(tiny_model("mistral"), mesh, activation_checkpointing=True)
    model(**shard_batch(packed(documents), mesh)).loss.backward()
    assert_same_gradients(model, expected.gradients)


class FirstKeys(Selector):
    def select(self, index, key_ranges):
        return torch.arange(self.topk, dtype=torch.int32).expand(1, len(key_ranges), 1, -1)


class WithoutBlocks(GroupedAttention):
    def queries(self):
        return GroupedQueries(*super().queries()[:2])


@on_ranks(1)
def test_a_selection_that_attention_would_misread_is_refused():
    mesh, llama = init_mesh(), spec_of(tiny_model("llama").config)
    micro = shard_batch(packed(random_documents([29])), mesh)
    for fields, settings, stage, message in [
        ({"selector": FirstKeys}, {}, "sparse", "outside key_ranges"),
        ({"selector": RecentKeys}, ADDED_BLOCKS, "sparse", "not blocks"),
        ({"attention": WithoutBlocks}, ADDED_BLOCKS, "frozen", "must return BlockQueries"),
        ({"attention": WithoutBlocks}, ADDED_BLOCKS, "dense", "must return BlockQueries"),
    ]:
        register(replace(llama, **fields), overwrite=True)
        with pytest.raises(ValueError, match=message):
            parallelize(tiny_model("llama", **settings), mesh, stage=stage)(**micro)


@on_ranks(1)
def test_an_installed_package_adds_its_types_through_an_entry_point(tmp_path):
    (tmp_path / "my_types.py").write_text(f"import {__name__} as test\ntest.register(test.OLMO2)\n")
    (info := tmp_path / "my_types-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: my-types\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[longshard.models]\nmine = my_types\n")
    sys.path.append(str(tmp_path))
    assert spec_of(AutoConfig.for_model("olmo2")) is OLMO2


@on_ranks(2)
def test_a_registered_types_export_loads_in_longshard_and_in_transformers(tmp_path):
    register(OLMO2)
    mesh, documents = init_mesh(cp=2), random_documents([29, 4, 17])
    export_pretrained(model := parallelize(tiny_model("olmo2", eos_token_id=1), mesh, stage="frozen"), tmp_path)
    micro = shard_batch(packed(documents), mesh)
    assert_near(load_pretrained(tmp_path, mesh, stage="frozen")(**micro).lm_loss, model(**micro).lm_loss, 1e-6)
    input_ids = documents[0]["input_ids"][None]
    micro = shard_batch({"input_ids": input_ids}, mesh)
    dense = unshard(load_pretrained(tmp_path, mesh, stage="base")(**micro).logits, micro)
    assert_near(dense, AutoModelForCausalLM.from_pretrained(tmp_path)(input_ids).logits)
