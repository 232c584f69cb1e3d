"""Finding NVIDIA's libraries, in their wheels or on the system."""

import ctypes
import functools
from types import ModuleType

from cuda.pathfinder import load_nvidia_dynamic_lib

from dcaffe.errors import CaffeError


def _load(name: str) -> str:
    try:
        return str(load_nvidia_dynamic_lib(name).abs_path)
    except RuntimeError:
        raise CaffeError(
            f"NVIDIA's {name} library is missing: install dcaffe's cuda12 or cuda13 extra"
        ) from None


@functools.cache
def cublas_library() -> ctypes.CDLL:
    return ctypes.CDLL(_load("cublas"))


@functools.cache
def cudnn_frontend() -> ModuleType:
    for name in ("cudart", "nvrtc", "cublas", "cudnn"):  # the frontend and cuDNN open them by bare names
        _load(name)
    import cudnn

    return cudnn  # type: ignore[no-any-return]
