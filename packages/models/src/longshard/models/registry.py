"""The model types that longshard knows, and the checks that a model must pass to be trained."""

import shlex
from functools import cache
from importlib.metadata import entry_points
from pathlib import Path

from torch import nn
from transformers import PreTrainedConfig

from longshard.dtensor import UserError
from longshard.storage import model_files

from .attention.grouped import configured_window
from .multimodal import TextModelSpec
from .refusals import refuse_known_type
from .spec import ModelSpec
from .specs import BUILT_IN
from .transformers_private import has_own_loss_function

DENSE_LATENT_TYPES = ("deepseek_v3", "kimi_k2", "glm4_moe_lite", "youtu")
"""These train only after `convert`, which turns them into a type with indexers."""

ENTRY_POINTS = "longshard.models"

_SPECS = {spec.model_type: spec for spec in BUILT_IN}
_UNIMPLEMENTED = ("attention_dropout", "output_attentions", "output_hidden_states")


def register(spec: ModelSpec, *, overwrite: bool = False) -> None:
    """Add a model type, so that `parallelize`, `load_pretrained`, `convert` and the exports accept it.

    Call it on every rank, before the model is loaded or parallelized. Registering the same spec again does nothing.

    Args:
        spec: The type's description.
        overwrite: Whether it may take the place of the type's present spec, such as a built-in one.

    Raises:
        UserError: If a different spec is already registered for `spec.model_type`, and `overwrite` is off.
    """
    if not overwrite and _SPECS.get(spec.model_type, spec) != spec:
        raise UserError(f"The model type {spec.model_type!r} is registered already. Pass overwrite=True to replace.")
    _SPECS[spec.model_type] = spec


@cache
def import_installed_types() -> None:
    """Import the modules that installed packages name under `ENTRY_POINTS`. Each registers its own types."""
    for entry in entry_points(group=ENTRY_POINTS):
        try:
            entry.load()
        except Exception as error:
            raise UserError(
                f"The entry point {entry.name} = {entry.value} of {ENTRY_POINTS} failed: {error!r}"
            ) from error


def model_types() -> list[str]:
    """List the model types that longshard can train.

    Returns:
        The `model_type` of each built-in or registered spec.
    """
    import_installed_types()
    return list(_SPECS)


def find_spec(model_type: str) -> ModelSpec | None:
    """Return the spec that is registered under this name, or `None`."""
    if model_type not in _SPECS:
        import_installed_types()
    return _SPECS.get(model_type)


def find_text_spec(multimodal_type: str) -> TextModelSpec | None:
    """Return the spec of the text model inside a multimodal model of this type, or `None`."""
    if multimodal_type in _SPECS:
        return None
    import_installed_types()
    specs = (spec for spec in _SPECS.values() if isinstance(spec, TextModelSpec))
    return next((spec for spec in specs if spec.multimodal.model_type == multimodal_type), None)


def spec_of(config: PreTrainedConfig) -> ModelSpec:
    """Look up a model's spec, and check that longshard implements every option in its config.

    Args:
        config: The model's config.

    Returns:
        The spec that is registered for its `model_type`.

    Raises:
        UserError: If no spec is registered for the type, or the config has an option that is not implemented.
    """
    if config.model_type in DENSE_LATENT_TYPES:
        raise UserError(
            f"A {config.model_type} model has no indexers, and trains only with them. {_conversion_advice(config)}"
        )
    if (spec := find_spec(config.model_type)) is None:
        if find_text_spec(config.model_type):
            raise UserError(
                f"longshard trains only the text model inside a {config.model_type} model. Open its folder with "
                "longshard.train.load_pretrained, whose exports keep all the other parts."
            )
        refuse_known_type(config, _SPECS)
        raise UserError(
            f"longshard trains the model types {', '.join(_SPECS)}, not {config.model_type!r}. "
            "longshard.models.register adds another."
        )
    for option in _UNIMPLEMENTED:
        if getattr(config, option, None):
            raise UserError(f"longshard does not implement {option}={getattr(config, option)}. Turn it off.")
    if not getattr(config, "is_causal", True):
        raise UserError("longshard does not implement is_causal=False. Its attention is causal.")
    spec.check_config(config)
    return spec


def require_indexers(config: PreTrainedConfig, stage: str, name: object = None) -> None:
    """Check that a model has the indexers that a stage needs.

    Args:
        config: The model's config.
        stage: The stage's name, for the error message.
        name: The model's folder or hub name, for the error message. The default is `config.name_or_path`.

    Raises:
        UserError: If the model has no indexers. The message gives the `convert` command.
    """
    if not (spec := spec_of(config)).sizes(config).topk:
        advice = f" {_conversion_advice(config, name)}" if spec.stores_indexers_apart else ""
        raise UserError(
            f"Stage {stage} needs indexers, and this {config.model_type} model has none. "
            f"It trains as it is in stage base.{advice}"
        )


def check_modules(model: nn.Module, config: PreTrainedConfig) -> None:
    """Raise `UserError` for a model whose modules would train differently than they run under transformers."""
    spec = spec_of(config)
    sizes, head = spec.sizes(config), dict(model.named_modules()).get(spec.paths.head)
    if head is None:
        raise UserError(f"{type(model).__name__} has no language-model head. Load it with AutoModelForCausalLM.")
    head = getattr(head, "original_module", head)  # peft's wrapper of a head that trains, which `parallelize` removes
    if not isinstance(head, nn.Linear) or head.bias is not None:
        raise UserError(
            f"{spec.paths.head} must be a plain linear layer without a bias. Leave it out of adapters and wrappers."
        )
    buffers = () if (rotary := spec.rotary(model)) is None else rotary.named_buffers()
    frequencies = (buffer for name, buffer in buffers if name.endswith("inv_freq"))
    if any(2 * buffer.numel() != sizes.rope for buffer in frequencies):
        raise UserError(f"RoPE must rotate {sizes.rope} channels, as the model needs. Drop partial_rotary_factor.")
    if configured_window(config) and not any(layer.pattern for layer in spec.layers(model)):
        raise UserError(
            f"The config has a sliding window, which the {spec.model_type} spec lacks. Set its key_pattern."
        )
    if sizes.topk and not sizes.window and all(layer.indexer is None for layer in spec.layers(model)):
        raise UserError("The config has indexer settings, but the model has no indexers. Load it with load_pretrained.")


def check_loss_function(model: nn.Module) -> None:
    """Raise `UserError` if the user has set the model's `loss_function`, which training would not call."""
    if has_own_loss_function(model):
        raise UserError("A parallelized model does not call its loss_function. Compute yours from log_probs.")


def _conversion_advice(config: PreTrainedConfig, name: object = None) -> str:
    source = str(name or config.name_or_path or "DENSE")
    if (Path(source) / model_files.INDEXER_SETTINGS).exists():
        return f"{source} has them, but transformers does not read its indexer/ folder. Open it with load_pretrained."
    return (
        f"To add them, run: longshard convert --model {shlex.quote(source)} --output SPARSE --topk 2048\n"
        "Then train SPARSE. In a program of your own, open it with load_pretrained."
    )
