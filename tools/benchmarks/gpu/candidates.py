"""The block sizes that the tuner tries. Trial `n` gives every kernel its `n`-th candidate."""

from longshard.kernels.triton.launching import Blocks, Budget

# Outer size, inner size, warps and stages. A kernel takes the first list that its name starts with.
_CANDIDATES = {
    "index_scores": "256,64,4,2 256,64,4,3 128,64,4,2 128,64,4,3 128,128,4,2 256,128,8,2 256,128,8,3 128,128,8,3 "
    "256,64,4,4 128,64,4,5 128,128,4,3 128,256,8,2",
    "index_gradients": "128,64,8,2 64,64,4,2 64,64,4,3 128,128,8,2 128,64,4,2 64,128,8,2 64,128,4,2 128,128,8,3 "
    "64,32,4,3 256,64,8,2 64,64,4,1 64,64,8,3",
    "top_k": "16,64,4,1 16,128,4,1 16,256,4,1 16,128,8,1 16,256,8,1 16,256,16,1 16,512,16,1 16,64,2,1",
    "sparse_key_gradient": "128,64,4,2 128,64,4,3 128,64,4,1 256,64,4,2 256,64,8,2 256,128,8,2 128,128,8,2 64,64,4,2 "
    "64,128,4,2 128,128,4,2 256,64,8,3 128,32,4,2",
    "sparse": "64,64,4,2 64,64,4,3 64,64,8,2 64,32,4,4 64,32,4,3 64,32,8,4 128,32,8,2 64,128,4,3 64,32,2,3 64,32,8,5 "
    "32,32,4,3 64,32,1,3",
    "block_scores": "256,128,8,3 256,128,8,2 256,128,8,4 128,128,4,2 128,128,4,3 128,128,8,3 256,64,4,3 128,64,4,3 "
    "256,64,8,4 128,256,8,2",
    # In the other block kernels, the size of a block sets the outer size.
    "block_backward": "128,64,8,3 128,64,8,2 128,64,8,4 128,32,8,3 128,32,8,4 128,32,8,5",
    "block": "128,128,8,3 128,128,8,2 128,64,8,3 128,64,8,2 128,64,4,2 128,64,4,3 128,64,4,4 128,32,8,3",
    "dense_backward": "128,32,8,3 128,32,8,2 128,64,8,2 128,64,8,3 64,32,4,3 64,32,4,2 64,64,4,2 64,64,4,3 "
    "128,32,8,4 128,16,8,4 64,64,8,2 64,32,4,4",
    "dense_matmul": "128,64,8,4 128,64,8,3 128,64,8,5 128,128,8,2 128,128,8,3 128,32,8,6 128,64,4,2 128,64,4,3 "
    "64,64,4,2 64,64,4,3 64,128,4,2 128,64,8,2",
    "dense": "128,64,8,3 128,64,8,2 128,128,8,2 128,128,8,3 128,32,8,3 128,32,8,2 64,64,4,2 64,64,4,3 64,32,4,3 "
    "64,128,4,2 128,64,4,3 128,32,8,4",
}


def candidate(name: str, budget: Budget, trial: int) -> Blocks | None:
    """Return the blocks of a launch in this trial, or `None` if its candidates have run out."""
    own = next(text.split() for start, text in _CANDIDATES.items() if name.startswith(start))
    if trial >= len(own):
        return None
    outer, *others = map(int, own[trial].split(","))
    return Blocks(min(max(outer, budget.outer[0]), budget.outer[1]), *others)
