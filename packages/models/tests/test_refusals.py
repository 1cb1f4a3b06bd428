"""Every type in transformers that has an indexer is trained, or refused with what longshard lacks for it."""

import json
import re
from pathlib import Path

import pytest
import transformers
from transformers import AutoConfig

from longshard.dtensor import UserError
from longshard.models import model_types, read_config, spec_of
from longshard.models.refusals import LACKING


def families_with_indexers():
    sources = Path(transformers.__file__).parent.glob("models/*/modeling_*.py")
    return {path.parent for path in sources if re.search(rb"\nclass \w*Indexer\w*\(", path.read_bytes())}


def test_each_type_with_an_indexer_is_trained_or_refused_by_name(tmp_path):
    families = {path for path in families_with_indexers() if not {path.name, f"{path.name}_text"} & {*model_types()}}
    assert {path.name for path in families} == set(LACKING)
    for family in families:
        source = (family / f"configuration_{family.name}.py").read_text()
        for model_type in re.findall(r'^    model_type = "(\w+)"', source, re.MULTILINE):
            if "vision" in model_type or "audio" in model_type:
                continue
            (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
            with pytest.raises(UserError, match=f"{model_type} model .* lacks {re.escape(LACKING[family.name])}"):
                read_config(tmp_path)


@pytest.mark.parametrize(
    ("inner", "message"),
    [("deepseek_v32", "holds a deepseek_v32 text model"), ("mistral_large4_text", "lacks keys and values shared")],
)
def test_a_multimodal_wrapper_is_refused_for_its_text_model(inner, message):
    with pytest.raises(UserError, match=f"llava model .*{message}"):
        spec_of(AutoConfig.for_model("llava", text_config={"model_type": inner}))
