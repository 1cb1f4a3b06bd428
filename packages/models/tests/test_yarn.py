"""The config that `extend_context` makes."""

import math

import pytest
from transformers import AutoConfig

from longshard.dtensor import UserError
from longshard.models import build_on_meta, spec_of
from longshard.models.configs.yarn import extend_context, yarn_of
from tests.support.released_models import FLASH

TEMPERATURE = 0.1 * math.log(4) + 1
"""YaRN multiplies each query and each key by this, at a factor of 4."""


def config_of(model_type, **settings):
    return AutoConfig.for_model(model_type, num_hidden_layers=1, **{"max_position_embeddings": 100} | settings)


def scales_of(config):
    """The factor on RoPE's cosines and sines, and the softmax's scale."""
    model, spec = build_on_meta(config), spec_of(config)
    return spec.rotary(model).attention_scaling, spec.layers(model)[0].attention.scaling


def test_the_given_config_is_left_as_it_is():
    before = (config := config_of("llama")).to_dict()
    assert extend_context(config, 400).max_position_embeddings == 400
    assert config.to_dict() == before


def test_grouped_queries_get_the_temperature_through_rope():
    _, softmax = scales_of(config := config_of("qwen3"))
    assert scales_of(extend_context(config, 400)) == pytest.approx((TEMPERATURE, softmax))


def test_latent_attention_gets_the_temperature_on_all_its_channels():
    _, softmax = scales_of(config := config_of("glm_moe_dsa"))
    assert scales_of(extend_context(config, 400)) == pytest.approx((1, softmax * TEMPERATURE**2))


@pytest.mark.parametrize(("factor", "positions", "expected"), [(4, 300, 12), (20, 300, 20), (4, 100, 4)])
def test_existing_yarn_only_gets_a_larger_factor(factor, positions, expected):
    yarn = {"rope_type": "yarn", "factor": factor, "original_max_position_embeddings": 25, "beta_fast": 8, "mscale": 2}
    config = config_of("deepseek_v32", rope_parameters=yarn)
    assert extend_context(config, positions).rope_parameters == config.rope_parameters | {"factor": expected}


@pytest.mark.parametrize(("scaling", "factor"), [(FLASH["rope_scaling"], 32), (None, 2)])
def test_deepseek_v4_is_extended_only_in_the_layers_that_see_far(scaling, factor):
    config = AutoConfig.for_model(**FLASH | {"rope_scaling": scaling and dict(scaling)})
    main, compress = extend_context(config, 2**21).rope_parameters.values()
    assert main == config.rope_parameters["main"]
    assert (compress["rope_type"], compress["factor"], compress["attention_factor"]) == ("yarn", factor, 1)


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0},
        {"rope_type": "linear", "factor": 2.0},
    ],
    ids=["llama3", "linear"],
)
def test_another_scaling_is_refused(rope):
    with pytest.raises(UserError, match="cannot combine that with YaRN"):
        extend_context(config_of("llama", rope_parameters=dict(rope)), 400)


@pytest.mark.parametrize(("positions", "message"), [(99, "has 100 positions already"), (4e2, "must be an integer")])
def test_a_length_that_extends_nothing_is_refused(positions, message):
    with pytest.raises(UserError, match=message):
        extend_context(config_of("llama"), positions)


CARD = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}
"""What Qwen3's model card says to add to a config of 40,960 positions."""


@pytest.mark.parametrize("rope", [None, CARD | {"original_max_position_embeddings": 40960}])
def test_the_user_chooses_the_length_to_count_from(rope):
    config = config_of("qwen3", max_position_embeddings=40960, rope_parameters=rope and dict(rope))
    assert yarn_of(extend_context(config, 131072)) == (4.0 if rope else 3.2, 40960)
    assert extend_context(config, 131072, original=32768).rope_parameters.items() >= CARD.items()


@pytest.mark.parametrize("original", [0, 101, 50.0])
def test_a_length_that_the_model_never_had_is_not_counted_from(original):
    with pytest.raises(UserError, match="from 1 to the model's 100 positions"):
        extend_context(config_of("llama"), 400, original=original)


def test_a_model_has_the_positions_that_its_yarn_reaches():
    config = config_of("qwen3", max_position_embeddings=40960, rope_parameters=dict(CARD))
    assert spec_of(config).sizes(config).max_positions == 131072
    assert extend_context(config, 131072).max_position_embeddings == 131072
