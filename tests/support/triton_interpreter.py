"""Spare Triton's interpreter the work that has no effect on what a kernel computes."""

import dataclasses

from triton.runtime import interpreter


def speed_up():
    """Patch the interpreter for the rest of this process."""
    _patch_the_language_once_per_launch()
    # The interpreter repeats every 32-bit sum and product in 64 bits, for an assertion that only debug mode makes.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)


def _patch_the_language_once_per_launch():
    """The interpreter patches all of `triton.language` at every call of a device function, though it stays patched."""
    patch_language, launch, patched_modules = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def patch_once(function):
        if function.__module__ in patched_modules:
            return None  # only a launch uses the result, and its call is the first
        patched_modules.add(function.__module__)
        return patch_language(function)

    def launch_afresh(executor, *args, **kwargs):
        patched_modules.clear()
        return launch(executor, *args, **kwargs)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_afresh
