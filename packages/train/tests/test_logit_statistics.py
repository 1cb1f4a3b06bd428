import torch

from longshard.train.modules.logit_statistics import LogitStatistics
from tests.support.compare import assert_near


def statistics_of(logits, targets):
    sums = LogitStatistics(torch.zeros(len(logits), 1))
    for part in logits.split(7, 1):
        sums.add(part.clone())
    return sums.lse[:, 0], *sums.result(targets).unbind(1)


def test_slices_of_the_vocabulary_give_the_statistics_of_the_whole():
    logits = (
        30 * torch.randn(9, 40, generator=torch.Generator().manual_seed(0)) * torch.linspace(0, 1, 9)[:, None] + 100
    )
    lse, entropy, mean, log_sum_sq, _ = statistics_of(logits, torch.zeros(9, dtype=torch.int64))
    assert_near(lse, logits.logsumexp(1), 1e-6)
    assert_near(entropy, torch.distributions.Categorical(logits=logits.double()).entropy(), 1e-5)
    assert_near(mean, logits.mean(1), 1e-6)
    assert_near(log_sum_sq, logits.softmax(1).square().sum(1).log(), 1e-5)


def test_the_first_of_equal_logits_is_the_top_one():
    logits = torch.zeros(4, 20).index_fill(1, torch.tensor([9, 10, 17]), 1)
    assert statistics_of(logits, torch.tensor([9, 10, 17, 0]))[-1].tolist() == [1, 0, 0, 0]
