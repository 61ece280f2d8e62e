"""The XOR mask of a WebSocket frame from a client."""

from collections.abc import Callable
from functools import cache

KEY_BYTES = 4
SHORT_BYTES = 512  # up to this size, Python masks in about a microsecond


def apply_mask(payload: bytes, key: bytes) -> bytes:
    """Masks `payload`, or unmasks it: the two are the same."""
    if len(payload) <= SHORT_BYTES:
        return _mask_in_python(payload, key)
    return _fastest_mask()(payload, key)


def _mask_in_python(payload: bytes, key: bytes) -> bytes:
    size = len(payload)
    repeated_key = (key * (size // KEY_BYTES + 1))[:size]
    return (int.from_bytes(payload) ^ int.from_bytes(repeated_key)).to_bytes(size)


@cache
def _fastest_mask() -> Callable[[bytes, bytes], bytes]:
    """The C function of the `websockets` package, on platforms where it has one.

    The extension is loaded alone, because importing its package takes as long as masking 20 MB.
    """
    from importlib.machinery import PathFinder
    from importlib.util import find_spec, module_from_spec

    package = find_spec("websockets")
    folders = package.submodule_search_locations if package else None
    spec = PathFinder.find_spec("websockets.speedups", folders) if folders else None
    if spec is None or spec.loader is None:
        return _mask_in_python
    try:
        extension = module_from_spec(spec)
        spec.loader.exec_module(extension)
    except ImportError:
        return _mask_in_python
    return getattr(extension, "apply_mask", _mask_in_python)
