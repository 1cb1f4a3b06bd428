"""Draw the results of a retrieval test."""

from collections.abc import Sequence
from io import BytesIO

from ..retrieval import Answer, summarize
from .files import PLOT_MARK


def draw(answers: Sequence[Answer], file_format: str) -> bytes:
    """Return a figure with the loss by length, and for each attention the exact matches by length and depth."""
    from matplotlib.figure import Figure

    by_length, cells = summarize(answers, "length"), summarize(answers, "length", "depth")
    names, lengths = list(by_length[0]["attention"]), [row["length"] for row in by_length]
    depths, labels = sorted({row["depth"] for row in cells}), [f"{length:,}" for length in lengths]
    figure = Figure(figsize=(3.4 * (1 + len(names)), 3.4), layout="constrained")
    curves, *grids = figure.subplots(1, 1 + len(names))
    for name, axes in zip(names, grids, strict=True):
        curves.plot(labels, [row["attention"][name]["loss"] for row in by_length], "o-", label=name)
        shares = {(row["depth"], row["length"]): row["attention"][name]["exact_match"] for row in cells}
        grid = [[shares.get((depth, length), float("nan")) for length in lengths] for depth in depths]
        image = axes.imshow(grid, vmin=0, vmax=1, aspect="auto", cmap="viridis")
        axes.set_xticks(range(len(lengths)), labels)
        axes.set_yticks(range(len(depths)), [f"{depth:.0%}" for depth in depths])
        axes.set(title=name.capitalize(), xlabel="Context in tokens", ylabel="Depth of the fact")
    curves.set(title="Loss on the answers", xlabel="Context in tokens", ylim=(0, None))
    curves.legend()
    figure.colorbar(image, ax=grids, label="Exact matches")
    figure.savefig(content := BytesIO(), format=file_format, dpi=150, metadata={"Creator": PLOT_MARK})
    return content.getvalue()
