"""A net's learned blobs: sharing them, filling them, and moving them to and from files."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from dcaffe.core.blob import Blob
from dcaffe.core.fillers import filled
from dcaffe.core.layer import require
from dcaffe.core.seeds import derive_seed
from dcaffe.core.shapes import describe_shape
from dcaffe.errors import CaffeError
from dcaffe.formats import batch_norm
from dcaffe.formats.blobs import StoredBlob, from_proto
from dcaffe.formats.files import FilePath, errors_in
from dcaffe.formats.forks import scales_after_batch_norm
from dcaffe.formats.weights import SavedBlob, SavedLayers, StoredWeights, read_weights, write_weights
from dcaffe.net.node import Node
from dcaffe.proto.caffe_pb2 import ParamSpec

logger = logging.getLogger(__name__)

_NAMES_IN_A_MESSAGE = 8


@dataclass
class Parameter:
    """A blob that its first user owns. Any user may give the multipliers."""

    blob: Blob
    spec: ParamSpec = field(default_factory=ParamSpec)


class Parameters:
    def __init__(self, nodes: Sequence[Node]) -> None:
        self._nodes = [node for node in nodes if node.layer.blobs]
        self._all_nodes = nodes
        self.owned: list[Parameter] = []
        named: dict[str, Parameter] = {}
        for node in self._nodes:
            specs = node.layer.param.param
            for index, blob in enumerate(node.layer.blobs):
                spec = specs[index] if index < len(specs) else ParamSpec()
                if spec.name in named:
                    with errors_in(node.place):
                        _share(blob, spec, named[spec.name])
                    continue
                self.owned.append(Parameter(blob))
                self.owned[-1].spec.CopyFrom(spec)
                if spec.name:
                    named[spec.name] = self.owned[-1]
        self._owners = {parameter.blob for parameter in self.owned}
        self.blobs = [blob for node in self._nodes for blob in node.layer.blobs]
        for blob in self.blobs:
            blob.has_fixed_shape = True  # layers trust these sizes

    def initialize(self, seed: int, lenders: Mapping[str, Sequence[Blob]]) -> None:
        """Fill the blobs, except those that come from a layer of the same name in `lenders`."""
        self.share_with(lenders)
        borrowed = {blob.data_storage for blobs in lenders.values() for blob in blobs}
        for number, node in enumerate(self._nodes):
            layer = node.layer
            with errors_in(node.place):
                if given := [from_proto(stored) for stored in layer.param.blobs]:
                    self._check(node, given, "the prototxt")
                    layer.param.ClearField("blobs")
                for index, (blob, filler) in enumerate(zip(layer.blobs, layer.fillers, strict=True)):
                    if blob in self._owners and blob.data_storage not in borrowed:
                        if given:
                            blob.data[...] = given[index].values.reshape(blob.shape)
                        elif filler is not None:
                            random = np.random.default_rng(derive_seed(seed, number, index))
                            blob.data_storage.write(filled(filler, blob.shape, random))

    def share_with(self, lenders: Mapping[str, Sequence[Blob]]) -> None:
        """Take the lenders' blobs, in all layers or in none."""
        lent: dict[Blob, Blob] = {}
        for node in self._nodes:
            ours, theirs = node.layer.blobs, lenders.get(node.layer.param.name)
            if theirs is None:
                continue
            if [blob.shape for blob in ours] != [blob.shape for blob in theirs]:
                raise CaffeError(
                    f"{node.place}: its blobs are {_shapes(ours)}, but those to share are {_shapes(theirs)}"
                )
            lent.update(zip(ours, theirs, strict=True))
        # A layer without a namesake goes along with the one whose blob it shares.
        by_memory = {own.data_storage: blob for own, blob in lent.items()}
        for blob in self.blobs:
            blob.share_data(lent.get(blob) or by_memory.get(blob.data_storage, blob))

    def load(self, path: FilePath, must_match: bool = True) -> list[str]:
        """Take weights by layer name, all or nothing. Return the names of the layers that got none."""
        return self.take(read_weights(path), path, must_match)

    def take(self, weights: StoredWeights, path: FilePath, must_match: bool = True) -> list[str]:
        self._convert_batch_norms(weights, path)
        matches = [node for node in self._nodes if node.layer.param.name in weights]
        if must_match and self._nodes and not matches:
            stored = [name for name, blobs in weights.items() if blobs]
            raise CaffeError(f"{path}: none of its layers ({list_names(stored)}) has a namesake in the net")
        for node in matches:
            with errors_in(node.place):
                self._check(node, weights[node.layer.param.name], str(path))
        for node in matches:
            for blob, values in zip(node.layer.blobs, weights[node.layer.param.name], strict=False):
                if values is not None:
                    blob.data_storage.write(values.values)
        return [node.layer.param.name for node in self._nodes if node.layer.param.name not in weights]

    def save(self, path: FilePath, net_name: str, hdf5: bool) -> None:
        write_weights(path, net_name, self.copies(with_diffs=False), hdf5)

    def copies(self, with_diffs: bool) -> SavedLayers:
        def saved(blob: Blob) -> SavedBlob:
            diff = blob.diff_storage.read().reshape(blob.shape) if with_diffs else None
            return SavedBlob(blob.data_storage.read().reshape(blob.shape), diff, blob in self._owners)

        return [(node.layer.param, [saved(blob) for blob in node.layer.blobs]) for node in self._all_nodes]

    def _convert_batch_norms(self, weights: StoredWeights, path: FilePath) -> None:
        params = [node.layer.param for node in self._all_nodes]
        scales = {params[norm].name: params[at].name for norm, at in scales_after_batch_norm(params).items()}
        counts = {node.layer.param.name: len(node.layer.blobs) for node in self._nodes}
        for node in self._nodes:
            if node.layer.type == "BatchNorm" and (name := node.layer.param.name) in weights:
                with errors_in(node.place), errors_in(path):
                    batch_norm.convert(weights, name, counts, scales.get(name))

    def _check(self, node: Node, stored: Sequence[StoredBlob | None], source: str) -> None:
        blobs = node.layer.blobs
        missing = [blob for index, blob in enumerate(blobs) if index >= len(stored) or stored[index] is None]
        require(
            len(stored) <= len(blobs) and not self._owners.intersection(missing),
            f"it has {len(blobs)} learned blobs, but {source} has {len(stored)} for it",
        )
        for index, (blob, values) in enumerate(zip(blobs, stored, strict=False)):
            if values is not None and not values.fits(blob.shape):
                raise CaffeError(
                    f"its blob {index} is {describe_shape(blob.shape)}, "
                    f"but {describe_shape(values.values.shape)} in {source}. "
                    "To learn this layer from scratch, rename it."
                )


def list_names(names: Sequence[str]) -> str:
    more = len(names) - _NAMES_IN_A_MESSAGE
    return ", ".join(names[:_NAMES_IN_A_MESSAGE]) + (f" and {more} more" if more > 0 else "")


def _shapes(blobs: Sequence[Blob]) -> str:
    return " and ".join(describe_shape(blob.shape) for blob in blobs)


def _share(blob: Blob, spec: ParamSpec, owner: Parameter) -> None:
    is_permissive = spec.share_mode == spec.PERMISSIVE
    require(
        blob.count == owner.blob.count if is_permissive else blob.shape == owner.blob.shape,
        f'it needs "{spec.name}" to be {_shapes([blob])}, but that is {_shapes([owner.blob])}',
    )
    blob.share_data(owner.blob)
    blob.share_diff(owner.blob)
    for multiplier in ("lr_mult", "decay_mult"):
        if spec.HasField(multiplier):
            value = getattr(spec, multiplier)
            require(
                not owner.spec.HasField(multiplier) or getattr(owner.spec, multiplier) == value,
                f'its {multiplier} for "{spec.name}" differs from an earlier layer\'s',
            )
            setattr(owner.spec, multiplier, value)
