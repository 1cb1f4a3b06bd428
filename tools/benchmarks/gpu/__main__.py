"""This benchmark alone, without the imports of the others."""

import typer

from . import gpu

if __name__ == "__main__":  # a task's process imports this module too
    typer.run(gpu)
