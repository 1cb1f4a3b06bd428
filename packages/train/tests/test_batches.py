import pytest
import torch
import torch.distributed as dist

from longshard.dtensor import init_mesh
from longshard.train import shard_batch, shard_microbatches, unshard
from longshard.train.batches.documents import read_documents
from tests.support import pretend
from tests.support.hf_models import packed, padded, random_documents
from tests.support.ranks import on_ranks

DOCUMENTS = random_documents([4, 1, 1, 6])


def tensors(**rows):
    return {name: torch.tensor(values) for name, values in rows.items()}


@pytest.mark.parametrize(
    "batch",
    [
        padded(DOCUMENTS),
        padded(DOCUMENTS, "left"),
        packed(DOCUMENTS),
        packed(DOCUMENTS, return_position_ids=False, return_flash_attn_kwargs=True),
        packed(DOCUMENTS, return_position_ids=False, return_seq_idx=True),
        packed(DOCUMENTS, return_flash_attn_kwargs=True, return_seq_idx=True),
    ],
)
def test_every_collator_gives_the_same_documents(batch):
    read = read_documents(batch)
    assert read.lengths == [4, 1, 1, 6]
    assert read.input_ids.tolist() == [token for d in DOCUMENTS for token in d["input_ids"].tolist()]
    assert read.position_ids.tolist() == [0, 1, 2, 3, 0, 0, 0, 1, 2, 3, 4, 5]
    assert read.targets.tolist() == [label for d in DOCUMENTS for label in [*d["labels"][1:].tolist(), -100]]


def test_a_padded_row_may_hold_several_documents():
    mask, positions = [[1, 1, 1, 0], [0, 1, 1, 1]], [[0, 1, 0, 0], [1, 5, 7, 2]]
    read = read_documents(tensors(input_ids=[[1] * 4] * 2, attention_mask=mask, position_ids=positions))
    assert read.lengths == [2, 1, 2, 1]
    assert read.position_ids.tolist() == [0, 1, 0, 5, 7, 2]


def test_a_masked_token_inside_a_document_takes_a_position():
    read = read_documents(tensors(input_ids=[[5, 6, 7, 8]], attention_mask=[[0, 1, 0, 1]]))
    assert (read.lengths, read.position_ids.tolist()) == ([2], [0, 2])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"input_ids": [1, 2, 3]}, r"\[rows, columns\]"),
        ({"input_ids": [[1.0, 2.0, 3.0]]}, "integers"),
        ({"input_ids": [[1, -2, 3]]}, "no token id"),
        ({"labels": [[1, -1, 3]]}, "-100"),
        ({"labels": [[1, 2]]}, "but input_ids is"),
        ({"attention_mask": [[1, 2, 2]]}, "only 0 and 1"),
        ({"cu_seq_lens_q": [0, 2]}, "rises from 0 to the 3"),
        ({"cu_seq_lens_q": [0, 3], "position_ids": [[0, 1, 0]]}, "restart inside"),
        ({"shift_labels": [[2, 3, -100]]}, "shift_labels, which would be lost"),
    ],
)
def test_a_malformed_batch_is_refused(changes, message):
    with pytest.raises(ValueError, match=message):
        read_documents(tensors(**({"input_ids": [[1, 2, 3]]} | changes)))


@on_ranks(4)
def test_disagreement_raises_on_every_rank():
    mesh, last, good = init_mesh(cp=2), dist.get_rank() == 3, packed(DOCUMENTS)
    for message, batches in [
        ("Ranks 2 and 3 share a CP group", [good | {"input_ids": good["input_ids"] + last}]),
        ("Rank 3 has 2 micro-batches", [good] * (1 + last)),
        ("Rank 3's batch: A batch must", [{} if last else good]),
        ("has labels", [good | {"labels": None} if dist.get_rank() > 1 else good]),
    ]:
        with pytest.raises(ValueError, match=message):
            shard_microbatches(batches, mesh)


@pytest.mark.parametrize("count", [2, 30])
@on_ranks(4)
def test_all_ranks_learn_each_micro_batchs_size(count):
    mesh, lengths = init_mesh(cp=2), [[1 + (5 * n + 3 * rank) % 11 for n in range(count)] for rank in (0, 1)]
    micros = shard_microbatches([packed(random_documents([n, 1])) for n in lengths[dist.get_rank() // 2]], mesh)
    assert [micro["shard"].longest_document for micro in micros] == list(map(max, *lengths))
    assert [micro["shard"].most_tokens for micro in micros] == [n // 2 + 1 for n in map(max, *lengths)]
    assert micros[0]["shard"].totals.tokens == sum(map(sum, lengths)) + 2 * count


@pretend.on_ranks(2)
def test_sharding_and_unsharding_never_wait_for_the_device():
    mesh, batch = init_mesh(cp=2), packed(random_documents([9, 4]))
    with pretend.recording() as log:
        micro = shard_batch(batch, mesh)
        assert {collective.on_host for collective in log.collectives} == {True}
        unshard(micro["input_ids"], micro)
    assert not log.waits
    assert not log.pageable


@on_ranks(3)
def test_unshard_restores_the_batch():
    mesh = init_mesh(cp=3)
    for batch in (padded(DOCUMENTS, "left"), padded(DOCUMENTS[1:2])):
        micro = shard_batch(batch, mesh)
        assert torch.equal(unshard(micro["input_ids"], micro), batch["input_ids"] * batch["attention_mask"])


@on_ranks(1)
def test_unshard_refuses_another_number_of_tokens():
    micro = shard_batch(packed(DOCUMENTS), init_mesh())
    with pytest.raises(ValueError, match="this rank's tokens"):
        unshard(torch.zeros(1, 9), micro)
