"""Runs PyTorch's scaled_dot_product_attention on flashattn, as FlashTorch does in Java.

The build puts this file in integrations/pytorch/target/python, with the libraries that it loads.
"""

import ctypes
import importlib
import itertools
from pathlib import Path

_FOLDER = Path(__file__).resolve().parent
_PLUGINS = {"sm90": 2, "sm80": 3}  # FLASHATTN_BACKEND_*
_ERROR_BYTES = 512

_core = ctypes.CDLL(str(_FOLDER / "libflashattn.so"))
_library = ctypes.CDLL(str(_FOLDER / "libflashattn_torch.so"))
_library.flashattn_torch_calls.restype = ctypes.c_uint64
_library.flashattn_torch_passed_on.restype = ctypes.c_char_p


def _call(function: "ctypes._NamedFuncPointer", *arguments: int | bytes) -> None:
    error = ctypes.create_string_buffer(_ERROR_BYTES)
    if function(*arguments, error) != 0:
        raise RuntimeError(error.value.decode(errors="replace"))


def _load_plugins() -> None:
    paths = {code: _FOLDER / f"libflashattn_{name}.so" for name, code in _PLUGINS.items()}
    present = {code: path for code, path in paths.items() if path.exists()}
    if not present:
        raise RuntimeError(f"{_FOLDER} has no CUDA plug-in; build with -Dflashattn.backends=all")
    for code, path in present.items():
        _call(_core.flashattn_backend_load, code, bytes(path))


def install(*, cuda: bool = False) -> None:
    """Takes the CPU's calls from now on. `cuda` adds those of CUDA."""
    importlib.import_module("torch")
    if cuda:
        _load_plugins()
    _call(_library.flashattn_torch_install, cuda)


def uninstall() -> None:
    """Leaves later calls to PyTorch. Calls that were taken still get their gradients."""
    _library.flashattn_torch_uninstall()


def calls() -> int:
    """How many calls were taken since `install`."""
    return int(_library.flashattn_torch_calls())


def passed_on() -> dict[str, int]:
    """How many calls went to PyTorch since `install`, by reason."""
    reasons = {}
    count = ctypes.c_uint64()
    for index in itertools.count():
        reason = _library.flashattn_torch_passed_on(index, ctypes.byref(count))
        if reason is None:
            break
        reasons[reason.decode()] = count.value
    return reasons
