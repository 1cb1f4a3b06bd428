"""Write the manual that comes with Python, the topics of `help()`, to manual/train.jsonl and manual/held-out.jsonl.

The text is the Python Software Foundation's, under the PSF License.
"""

import json
from pathlib import Path
from pydoc_data.topics import topics

HELD_OUT = ("specialnames", "types")  # each has over 8,192 tokens


def write_manual(folder: Path) -> None:
    """Write train.jsonl and held-out.jsonl to `folder`, with one topic on each line."""
    folder.mkdir(parents=True, exist_ok=True)
    seen = set[tuple[str, ...]]()
    with (folder / "train.jsonl").open("w") as train, (folder / "held-out.jsonl").open("w") as held_out:
        # Long topics repeat short ones. Each paragraph is kept where it comes first, so none is in both files.
        for name in sorted(topics, key=lambda name: (name not in HELD_OUT, -len(topics[name]))):
            paragraphs = topics[name].split("\n\n")
            new = [paragraph for paragraph in paragraphs if tuple(paragraph.split()) not in seen]
            seen.update(tuple(paragraph.split()) for paragraph in paragraphs)
            if 2 * len(new) > len(paragraphs):
                print(json.dumps({"text": "\n\n".join(new)}), file=held_out if name in HELD_OUT else train)


if __name__ == "__main__":
    write_manual(Path("manual"))
