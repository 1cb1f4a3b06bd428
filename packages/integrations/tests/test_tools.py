"""GRPO on dialogues in which the model calls tools, against TRL's own trainer in one process."""

import datasets
import pytest

from longshard.dtensor import init_mesh
from tests.support.on_policy import prompts, run_ours, run_parent, save_converted
from tests.support.ranks import on_ranks
from tests.support.trainers import assert_same_results, save_model, tokenizer

_TEMPLATE = (
    "{% for m in messages %}{{ '<assistant>' if m.role == 'assistant' else '<user>' }} {{ m.content }} "
    "{% for call in m.tool_calls or [] %}{{ call | tojson }} {% endfor %}<eos>{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)


def _parse(ids, **_):
    """A random model writes no calls, so two thirds of its answers count as one."""
    call = {"type": "function", "function": {"name": "double", "arguments": {"number": ids[0] % 20}}}
    return {"role": "assistant", "content": ""} | ({"tool_calls": [call]} if ids[0] % 3 else {})


def double(number: int) -> str:
    """Double a number.

    Args:
        number: The number.
    """
    return " ".join([str(2 * number)] * (1 + number % 3))


class Counter:
    def reset(self, **_):
        self.total = 0

    def double(self, number: int) -> str:
        """Double the sum of the numbers so far.

        Args:
            number: The next number.
        """
        self.total += number
        return double(self.total % 20)


@pytest.mark.parametrize(
    ("model_type", "tools"), [("converted", {"tools": [double]}), ("glm_moe_dsa", {"environment_factory": Counter})]
)
@on_ranks(2)
def test_several_turns(tmp_path, model_type, tools):
    folder = save_converted(tmp_path) if model_type == "converted" else save_model(tmp_path, model_type)
    talker = tokenizer()
    talker.chat_template, talker.response_template, talker.parse_response = _TEMPLATE, {}, _parse
    dialogues = {"prompt": [[{"role": "user", "content": text}] for text in prompts()["prompt"]]}
    given = tools | {"processing_class": talker, "train_dataset": datasets.Dataset.from_dict(dialogues)}
    settings = {"given": given, "beta": 0.1, "max_completion_length": 40}
    expected = run_parent("GRPO", folder, **settings)
    assert expected.logs[0]["tools/call_frequency"] > 1
    assert expected.logs[0]["tools/failure_frequency"] == 0
    assert_same_results(run_ours("GRPO", folder, init_mesh(cp=2), **settings), expected)
