"""How two architectures differ in what they compute."""

from collections.abc import Iterator

import msgspec

from sublet.models.spec import Architecture

# A fine-tune may differ in these: the first two are patched, and the others change no product.
FREE_FIELDS = ("vocab_size", "tied_head", "max_positions", "family", "names", "kv_bits")


def differences(theirs: Architecture, ours: Architecture) -> list[str]:
    """Each once, however many layers have it: "it has head size 64, not 128"."""
    return list(dict.fromkeys(_differences("", theirs, ours)))


def _differences(name: str, theirs: object, ours: object) -> Iterator[str]:
    if theirs == ours:
        return
    if isinstance(ours, tuple) and isinstance(theirs, tuple):
        yield from _differences(name, len(theirs), len(ours))
        for pair in zip(theirs, ours, strict=False):
            yield from _differences("" if isinstance(pair[1], msgspec.Struct) else name, *pair)
    elif not isinstance(ours, msgspec.Struct):
        yield f"it has {name.replace('_', ' ')} {theirs}, not {ours}"
    elif type(theirs) is not type(ours):
        yield f"it has another kind of {name}"
    else:
        for field in ours.__struct_fields__:
            if field not in FREE_FIELDS:
                # A field such as `size` needs its owner's name, and `head_size` does not.
                inner = f"{name} {field}".strip() if "_" not in field and name != "mixer" else field
                yield from _differences(inner, getattr(theirs, field), getattr(ours, field))
