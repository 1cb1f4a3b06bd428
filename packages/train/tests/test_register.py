"""A model type that longshard does not know, added through `register` alone."""

from dataclasses import replace

import pytest
from transformers import AutoModelForCausalLM

from longshard.dtensor import UserError, init_mesh
from longshard.models import GroupedAttention, ModulePaths, grouped_sizes, grouped_spec, register
from longshard.train import export_pretrained, load_pretrained, parallelize, shard_batch, unshard
from tests.support.compare import assert_near
from tests.support.hf_models import packed, random_documents, tiny_model
from tests.support.ranks import on_ranks
from tests.support.stages import check_stages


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
    check_stages(tiny_model("olmo2", eos_token_id=1), init_mesh(cp=2), random_documents([29, 4, 17]))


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
