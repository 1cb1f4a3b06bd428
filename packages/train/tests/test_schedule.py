"""The learning rate within a stage."""

from dataclasses import replace
from itertools import pairwise

import pytest

from longshard.train.schedule import Growth, Phase, Shape


def rates_of(phase, first=None):
    return [phase.rate(step) for step in range(first or phase.steps.start, phase.steps.stop)]


def stable(steps, **changes):
    return Phase("sparse", range(1, steps + 1), 1.0, **{"warmup": 0.1, "shape": Shape.WSD, "decay": 0.2} | changes)


def test_a_constant_rate_stays_at_its_peak_after_the_warmup():
    phase = Phase("sparse", range(11, 21), peak_rate=2.0, warmup=0.4, shape=Shape.CONSTANT, decay=0.5)
    assert rates_of(phase) == [0.5, 1.0, 1.5, *[2.0] * 7]


def test_wsd_falls_linearly_in_its_last_steps():
    phase = Phase("sparse", range(11, 21), peak_rate=2.0, warmup=0.2, shape=Shape.WSD, decay=0.3)
    assert rates_of(phase) == [1.0, *[2.0] * 6, 1.5, 1.0, 0.5]


@pytest.mark.parametrize("steps", [1, 2, 3])
@pytest.mark.parametrize("shape", Shape)
@pytest.mark.parametrize(("warmup", "decay"), [(0, 0), (0, 1), (1, 0), (0.5, 0.5)])
def test_every_step_of_a_very_short_stage_trains(steps, shape, warmup, decay):
    assert all(0 < rate <= 1 for rate in rates_of(stable(steps, shape=shape, warmup=warmup, decay=decay)))


@pytest.mark.parametrize("warmup", [0, 0.1])
def test_a_cosine_that_has_grown_warms_up_to_the_longer_curve(warmup):
    longer = Phase("sparse", range(1, 201), peak_rate=1.0, warmup=warmup)
    rates = rates_of(replace(longer, grown=Growth(100, 0.1)), 100)
    assert rates[0] == 0.1
    assert max(after / before for before, after in pairwise(rates)) == pytest.approx(1.5)
    assert rates[10:] == rates_of(longer, 110)


@pytest.mark.parametrize("reached", [0.3, 1.0], ids=["in its warm-up", "at its peak"])
def test_a_cosine_does_not_drop_into_the_longer_schedules_warmup(reached):
    longer = Phase("sparse", range(1, 2001), peak_rate=1.0, warmup=0.1)
    rates = rates_of(replace(longer, grown=Growth(9, reached)), 9)
    assert rates[:192] == sorted(rates[:192])
    assert (rates[0], rates[191:]) == (reached, rates_of(longer, 200))


def test_a_stable_rate_does_not_drop_into_the_longer_schedules_warmup():
    rates = rates_of(stable(1000, grown=Growth(50, 1.0)), 51)
    assert rates == [1.0] * 750 + rates_of(stable(1000), 801)


def test_a_stage_that_grows_again_before_its_next_step_still_has_its_rate():
    assert stable(10_000, grown=Growth(100, 1.0)).rate(100) == 1


def test_a_decay_begins_no_earlier_than_the_step_at_which_the_stage_grew():
    assert rates_of(stable(103, grown=Growth(100, 1.0)), 101) == [0.75, 0.5, 0.25]


def test_a_rate_that_has_decayed_rises_to_its_peak_again_and_decays_at_the_new_end():
    rates = rates_of(stable(300, grown=Growth(100, stable(100).rate(100))), 100)
    assert max(after - before for before, after in pairwise(rates)) <= 1 / 30 + 0.01
    assert rates[30:] == rates_of(stable(300), 130)
