"""Parameter sharding on FSDP2, with exact gradients."""

from .policies import MixedPrecisionPolicy
from .shard import fully_shard

__all__ = ["MixedPrecisionPolicy", "fully_shard"]
