"""What a config says about its routers' load-balancing loss."""

from transformers import PreTrainedConfig

from ..registry import spec_of

ROUTER_LOSS_SWITCH = "output_router_logits"
"""The setting of a config, and the argument of a call, with which transformers turns the loss on."""


def has_router_loss(config: PreTrainedConfig) -> bool:
    """Whether the model has routers whose logits transformers records, from which a balancing loss is computed."""
    return hasattr(config, ROUTER_LOSS_SWITCH) and spec_of(config).sizes(config).experts > 0


def configured_router_loss_weight(config: PreTrainedConfig) -> float:
    """Return the config's coefficient. The types that are released with a routing bias alone have none."""
    return getattr(config, "router_aux_loss_coef", 0.0) if has_router_loss(config) else 0.0
