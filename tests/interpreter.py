"""Makes Triton's interpreter several times faster, without changing what it computes."""

from dataclasses import replace
from functools import cache


@cache
def speed_up_interpreter():
    from triton.runtime import interpreter

    # It works out whether each integer operation overflows, but only debug mode reads the answer.
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=builder.options.debug)

    # It patches all of `triton.language` at each call of a helper. Once a module will do.
    patch, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def patch_once(function):
        if function.__module__ in patched:
            return None
        patched.add(function.__module__)
        return patch(function)

    def launch_afresh(*args, **kwargs):
        patched.clear()
        return launch(*args, **kwargs)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_afresh
