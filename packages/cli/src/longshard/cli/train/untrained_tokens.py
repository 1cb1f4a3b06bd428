"""Find the chat template's tokens that a base model has never learned, such as its end of turn.

LoRA leaves the embedding and the head frozen. The head then gives such a token the same logit as other unused ones, so
the model could never learn to stop. The command therefore trains these tokens' rows beside the adapter.
"""

import torch
from torch.nn.functional import normalize

from longshard.models import build_on_meta, spec_of
from longshard.models.internal import stored_tensors, ties_head

from ..inputs import ModelInputs

_SAME_DIRECTION = 0.99
"""Training pushes the rows of all unseen tokens the same way. Two learned rows are never this alike."""
_MAX_OTHERS = 2048


def untrained_tokens(model: ModelInputs) -> list[int]:
    """Return the ids of the template's added tokens whose row of the head is zero, or like an unused token's."""
    tokenizer, files = model.tokenizer, model.weights
    added = {number: token.content for number, token in tokenizer.added_tokens_decoder.items()}
    template = f"{tokenizer.chat_template} {tokenizer.eos_token}"
    marks = [number for number, text in added.items() if text in template and number < model.sizes.vocabulary]
    if files is None or not marks:
        return []
    paths = spec_of(model.config).paths
    name = f"{paths.embedding if ties_head(model.config) else paths.head}.weight"
    key = next(each.key for each in stored_tensors(build_on_meta(model.config), files.entries) if each.name == name)
    # Unused tokens are among the added ones, and in the rows that pad the vocabulary.
    others = [number for number in (*added, *range(len(tokenizer), model.sizes.vocabulary)) if number not in marks]
    ids = [*marks, *(number for number in others[-_MAX_OTHERS:] if number < model.sizes.vocabulary)]
    rows = torch.cat([files.read(key, slice(number, number + 1)) for number in ids]).float()
    likeness = (normalize(rows[: len(marks)]) @ normalize(rows).T).fill_diagonal_(0).amax(1)
    is_untrained = (likeness > _SAME_DIRECTION) | (rows[: len(marks)].norm(dim=1) < 1e-6)
    return [number for number, untrained in zip(marks, is_untrained.tolist(), strict=True) if untrained]
