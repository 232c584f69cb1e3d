"""Layers that users write in NumPy."""

import importlib
import importlib.util
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import cast

from dcaffe.core import timeline
from dcaffe.core.blob import mirrored_storages
from dcaffe.core.host_blob import HostBlob
from dcaffe.core.layer import MANY, Blobs, DeviceLayer, Layer, register_layer, require
from dcaffe.formats.names import suggestion
from dcaffe.proto.caffe_pb2 import LayerParameter


@register_layer("Python")
def create_python_layer(param: LayerParameter) -> Layer:
    module, name = param.python_param.module, param.python_param.layer
    require(all(module.split(".")) and name, "python_param needs a module and a layer")
    package = module.partition(".")[0]
    if package not in sys.modules and importlib.util.find_spec(package) is None:
        require(
            Path(f"{package}.py").exists() or Path(package).is_dir(),
            f'there is no Python module "{module}". Add its folder to PYTHONPATH.',
        )
        sys.path.append(str(Path.cwd()))
    members = vars(importlib.import_module(module))
    classes = {
        key: kind for key, kind in members.items() if isinstance(kind, type) and issubclass(kind, Layer)
    }
    require(name in classes, f'module "{module}" has no caffe.Layer "{name}".{suggestion(name, classes)}')
    return classes[name](param)


def adapt(layer: Layer, param: LayerParameter) -> DeviceLayer:
    """The form in which a net runs a layer."""
    if isinstance(layer, DeviceLayer):
        return layer
    return _Inner(param, layer) if param.bottom else _Source(param, layer)


class _Adapter(DeviceLayer):
    """Calls the user's methods on every pass, with host copies of the bottoms and tops."""

    bottom_counts = top_counts = range(MANY)
    works_in_place = True

    def __init__(self, param: LayerParameter, user: Layer) -> None:
        super().__init__(param)
        self._user, self._must_reshape = user, False
        user.blobs, user.type = self.blobs, self.type
        user.param_str, user.phase = param.python_param.param_str, param.phase
        vars(user)["param_str_"] = user.param_str  # its name in early Caffe, which py-faster-rcnn still uses

    @property
    def face(self) -> Layer:
        return self._user

    def setup(self, bottom: Blobs, top: Blobs) -> None:
        copies = {blob: HostBlob(self.device.float_type) for blob in (*bottom, *top)}  # one for both in place
        self._bottom, self._top = [copies[blob] for blob in bottom], [copies[blob] for blob in top]
        self._call(["setup", "reshape"], bottom, top)
        for copy, blob in zip(self._top, top, strict=True):
            if copy.has_used_data and blob not in bottom:
                copy.store_data(blob)

    def forget_shapes(self) -> None:
        self._must_reshape = True

    def reshape(self, bottom: Blobs, top: Blobs) -> None:
        # Only for new bottoms: the user's `forward` may have shaped the tops in a way that `reshape` undoes.
        if self._must_reshape or [blob.shape for blob in bottom] != [copy.shape for copy in self._bottom]:
            self._must_reshape = False
            self._call(["reshape"], bottom, top)
        self._shape_tops(top)

    def backward(self, top: Blobs, propagate_down: Sequence[bool], bottom: Blobs) -> None:
        for blob in self.blobs:
            if not blob.adds_to_diff():
                self.device.fill(blob.device_diff, 0)
        self.device.on_host(partial(self._run_backward, list(top), list(propagate_down), list(bottom)))

    def _run_forward(self, bottom: Blobs, top: Blobs) -> None:
        for copy, blob in zip(self._top, top, strict=True):
            if blob.diff_storage.loss_weight:  # some losses work out their gradient in `forward`
                copy.load_diff(blob)
        self._call(["reshape", "forward"], bottom, top)
        # A layer with no tops may be there to alter its bottoms.
        for copy, blob in zip(self._top or self._bottom, top or bottom, strict=True):
            if copy.has_used_data or (top and copy in self._bottom):
                copy.store_data(blob)

    def _run_backward(self, top: Blobs, propagate_down: list[bool], bottom: Blobs) -> None:
        for copy, blob in zip(self._top, top, strict=True):
            copy.load_diff(blob)
        with self._in_user_code():
            self._user.backward(cast(Blobs, self._top), propagate_down, cast(Blobs, self._bottom))
        for copy, blob, wanted in zip(self._bottom, bottom, propagate_down, strict=True):
            require(copy.shape == blob.shape, "its backward pass changed the shape of a bottom")
            if wanted or copy.has_used_diff:
                copy.store_diff(blob)

    def _call(self, methods: list[str], bottom: Blobs, top: Blobs) -> None:
        for copy, blob in zip(self._bottom, bottom, strict=True):
            copy.load_data(blob)
        with self._in_user_code():
            for method in methods:
                getattr(self._user, method)(self._bottom, self._top)
        for copy, blob in zip(self._bottom, bottom, strict=True):
            require(copy.shape == blob.shape, "it changes the shape of a bottom")
        self._shape_tops(top)

    def _shape_tops(self, top: Blobs) -> None:
        for index, (copy, blob) in enumerate(zip(self._top, top, strict=True)):
            in_place = copy in self._bottom[index : index + 1]
            blob.reshape(*copy.shape, dtype=blob.diff_storage.dtype if in_place else None)

    @contextmanager
    def _in_user_code(self) -> Iterator[None]:
        """The learned blobs are the net's own, so their arrays are brought up to date for the call."""
        for storage in mirrored_storages(self.blobs):
            storage.read(storage.mirror)
        try:
            yield
        except Exception as error:
            error.add_note(f'in the Python layer "{self.param.name}"')
            raise
        for storage in mirrored_storages(self.blobs):
            storage.write(storage.array())


class _Source(_Adapter):
    writes_top = False

    def prepare(self, top: Blobs) -> None:
        with timeline.timed(timeline.DATA):
            self._run_forward([], top)


class _Inner(_Adapter):
    def prepare_from(self, bottom: Blobs, top: Blobs) -> None:
        self._run_forward(bottom, top)
