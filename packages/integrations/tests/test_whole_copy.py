"""A rollout's choices over several turns, the memory of its copy, and the ranks that wait for it."""

import gc
import time
import weakref
from datetime import timedelta

import torch
from transformers import GenerationConfig

from longshard.integrations.on_policy.leader import Leader
from longshard.integrations.on_policy.whole_copy import WholeCopy, as_batch
from longshard.models import ChoiceRecorder
from longshard.models.generation.inference import prepare_to_generate
from tests.support.hf_models import tiny_model
from tests.support.ranks import on_ranks

SETTINGS = GenerationConfig(max_new_tokens=5, pad_token_id=0, eos_token_id=99)


def test_each_row_gets_the_choices_of_its_own_tokens_and_none_for_others():
    prepare_to_generate(model := tiny_model())
    gathered = []
    copy = WholeCopy(lambda: gathered.append(1) or model, records=True)
    prompts = torch.arange(1, 25).view(2, 12)
    first = copy.generate(prompts, torch.ones_like(prompts), SETTINGS)
    with_tool = torch.cat([first[1:], torch.tensor([[7, 8, 9]])], 1)
    second = copy.generate(with_tool, torch.ones_like(with_tool), SETTINGS)
    records = copy.records_of([first[0].tolist(), second[0].tolist()])
    assert (gathered, [len(record["input_ids"]) for record in records]) == ([1], [17, 25])

    ids = torch.cat([torch.nn.functional.pad(first[:1], (8, 0)), second])
    mask, ids[0, 22] = torch.arange(25) >= torch.tensor([[8], [0]]), 60
    with ChoiceRecorder(model) as recorder:
        model(ids, attention_mask=mask)
    found, expected = (
        each["routed_experts"].sort(-1).values for each in (as_batch(records, ids, mask), recorder.choices(ids))
    )
    assert torch.equal(found[0, 8:22], expected[0, 8:22])
    assert torch.equal(found[1, :-1], expected[1, :-1])
    assert (found[0, 22:] == -1).all()


def test_an_earlier_answer_keeps_the_choices_that_sampled_it_and_the_weights_are_freed_at_once():
    prepare_to_generate(model := tiny_model("qwen3_moe"))
    copy, prompt = WholeCopy(lambda: model, records=True), torch.arange(1, 13)[None]
    first = copy.generate(prompt, torch.ones_like(prompt), SETTINGS)
    (sampled,) = copy.records_of(first.tolist())
    model.model.layers[1].mlp.gate.weight.data.neg_()  # so that the second turn chooses otherwise
    (found,) = copy.records_of(copy.generate(first, torch.ones_like(first), SETTINGS).tolist())
    assert torch.equal(found["routed_experts"][:16], sampled["routed_experts"][:16])
    assert (found["routed_experts"][:-1] >= 0).all()
    weights = [weakref.ref(each.untyped_storage()) for each in model.parameters()]
    gc.disable()
    try:
        copy.close()
        assert not any(each() is not None for each in weights)
    finally:
        gc.enable()


@on_ranks(2)
def test_a_rollout_may_take_longer_than_the_groups_timeout():
    torch.distributed.barrier()
    leader = Leader(torch.distributed.new_group(timeout=timedelta(seconds=4)), {"double": lambda number: 2 * number})
    assert leader.run(lambda: time.sleep(6) or leader.together("double", number=21)) == 42
