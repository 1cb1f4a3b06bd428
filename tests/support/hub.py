"""A cache of the hub with models of the tests' own. It sets this process offline, so use it inside `@on_ranks`."""

import secrets
import shutil

from huggingface_hub import constants


class Hub:
    def __init__(self, folder):
        self._folder = folder
        constants.HF_HUB_CACHE, constants.HF_HUB_OFFLINE = str(folder), True

    def push(self, name, files):
        """Make a folder's files the model's branch `main`, and return the new commit."""
        repository, commit = self._folder / f"models--{name.replace('/', '--')}", secrets.token_hex(20)
        shutil.copytree(files, repository / "snapshots" / commit)
        (repository / "refs").mkdir(exist_ok=True)
        (repository / "refs/main").write_text(commit)
        return commit
