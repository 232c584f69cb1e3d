"""BatchNorm."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

from dcaffe.core.blob import Arrangement, Blob
from dcaffe.core.group import Collectives, Wait
from dcaffe.core.layer import Blobs, DeviceLayer, register_layer, require
from dcaffe.core.shapes import describe_shape
from dcaffe.devices.binding import Argument
from dcaffe.devices.buffer import Buffer
from dcaffe.formats.batch_norm import STATISTICS
from dcaffe.kernels import Grid, Kernel, normalization
from dcaffe.proto.caffe_pb2 import FillerParameter

_LEAST_NVCAFFE_EPS = 1e-5


@register_layer("BatchNorm")
class BatchNorm(DeviceLayer):
    """y = (x - mean) / sqrt(variance + eps), channel by channel.

    Its blobs are decayed sums of the batches' means and variances, and the weight to divide them by. With
    NVCaffe's `scale_bias` they are moving averages, an unused 1, and a scale and a bias of its own.
    Both passes can take on what often follows: a Scale layer, the sum with a shortcut, and a ReLU.
    """

    works_in_place = True
    peers: Collectives | None = None  # the ranks whose batches count as one
    is_recorded_on_all_ranks = False

    def setup(self, bottom: Blobs, top: Blobs) -> None:
        param = self.param.batch_norm_param
        self.has_scale = param.scale_bias or param.HasField("scale_filler") or param.HasField("bias_filler")
        self.uses_batch = not param.use_global_stats if param.HasField("use_global_stats") else self.training
        self.eps = param.eps
        self.channels = (*bottom[0].shape, 1, 1)[1]
        for _ in range(2):
            self.add_parameter([self.channels])
        self.add_parameter([1], FillerParameter(value=int(self.has_scale)))
        if self.has_scale:
            self._set_up_as_nvcaffe()
        require(
            not any(spec.lr_mult for spec in self.param.param[:STATISTICS]),
            "BatchNorm's statistics are not learned: give its `param` entries lr_mult: 0",
        )
        while len(self.param.param) < STATISTICS:
            self.param.param.add(lr_mult=0)

    def _set_up_as_nvcaffe(self) -> None:
        param = self.param.batch_norm_param
        self.uses_batch &= self.training
        self.eps = max(param.eps, _LEAST_NVCAFFE_EPS)
        scale_filler = param.scale_filler if param.HasField("scale_filler") else FillerParameter(value=1)
        for filler in (scale_filler, param.bias_filler):
            self.add_parameter([self.channels], filler)
        for spec in self.param.param[:STATISTICS]:
            spec.lr_mult = spec.decay_mult = 0

    @property
    def is_stateless(self) -> bool:
        return not self.uses_batch

    def reshape(self, bottom: Blobs, top: Blobs) -> None:
        shape = bottom[0].shape
        require(
            (*shape, 1, 1)[1] == self.channels > 0,
            f"it normalises {self.channels} channels, but its bottom is {describe_shape(shape)}",
        )
        self._grid = Grid((bottom[0].count // self.channels,), self.channels)
        top[0].reshape_like(bottom[0])

    def forward(
        self,
        bottom: Blobs,
        top: Blobs,
        scale: DeviceLayer | None = None,
        shortcut: Blob | None = None,
        relu: bool = False,
    ) -> None:
        param = self.param.batch_norm_param
        x, statistics = _by_channel(bottom[0]).data(), self._pair("statistics")
        if self.uses_batch and self.peers:
            self._measure_with(self.peers, x, statistics, self._running)
        elif self.uses_batch:
            kernel, grid, fraction = normalization.batch_statistics, self._grid, param.moving_average_fraction
            self.device.launch(
                kernel, grid, x, statistics, self._running, grid.rows, eps=self.eps, fraction=fraction
            )
        else:
            self._use_running_statistics()
        self._normalize(x, top[0], scale, shortcut, relu)

    def fold_into(self, parameters: Sequence[Buffer], scale: DeviceLayer | None) -> list[Buffer]:
        """A convolution's weights and bias, changed so that it does this layer's work too."""
        weights, bias = parameters[0], parameters[1] if len(parameters) > 1 else None
        self._use_running_statistics()
        terms = self._pair("statistics"), self._affine(scale)
        folded = [self.workspace("weights", weights.size), self.workspace("bias", self.channels)]
        filters = Grid((self.channels,), weights.size // self.channels)
        self.device.launch(normalization.fold_into_filters, filters, weights, *terms, folded[0])
        self.device.launch(normalization.fold_into_bias, Grid((1,), self.channels), bias, *terms, folded[1])
        return folded

    def _use_running_statistics(self) -> None:
        arguments = Grid((1,), self.channels), self._running, self._pair("statistics")
        self.device.launch(normalization.global_statistics, *arguments, eps=self.eps)

    @property
    def _running(self) -> list[Buffer]:
        return [blob.device_data for blob in self.blobs[: 2 if self.has_scale else STATISTICS]]

    def _measure_with(
        self, peers: Collectives, x: Buffer, statistics: list[Buffer], running: list[Buffer]
    ) -> None:
        size, fraction = (
            normalization.MOMENTS * self.channels,
            self.param.batch_norm_param.moving_average_fraction,
        )
        moments, inverse_count = (
            self.workspace("moments", peers.size * size),
            self.workspace("share", self.channels),
        )
        require(self._grid.rows, "with sync_bn, no rank's batch may be empty")
        self.device.launch(
            normalization.rank_moments, self._grid, x, moments[peers.rank * size :][:size], self._grid.rows
        )
        self._exchange(peers.issue_gather, moments)
        arguments = moments, peers.size, statistics, running, inverse_count
        self.device.launch(
            normalization.joint_statistics,
            Grid((1,), self.channels),
            *arguments,
            eps=self.eps,
            fraction=fraction,
        )

    def _average_sums_with(self, peers: Collectives) -> None:
        sums, share = self.workspace("sums", 2 * self.channels), self.workspace("share", self.channels)
        self._exchange(peers.issue_sum, sums)
        self.device.launch(normalization.scale_forward, Grid((2,), self.channels), sums, share, None, sums)

    def _exchange(self, issue: Callable[[Buffer], Wait], buffer: Buffer) -> None:
        """NCCL lets a graph hold a collective only if all ranks capture it together."""
        if self.is_recorded_on_all_ranks:
            issue(buffer)()
        else:
            self.device.on_host(lambda: issue(buffer)())

    def recompute(self, bottom: Blobs, top: Blobs) -> None:
        self._normalize(_by_channel(bottom[0]).last_data(), top[0], None, None, relu=False)

    def _normalize(
        self, x: Buffer, top: Blob, scale: DeviceLayer | None, shortcut: Blob | None, relu: bool
    ) -> None:
        statistics, affine = self._pair("statistics"), self._affine(scale)
        added = _by_channel(shortcut).data() if shortcut else None
        with _by_channel(top).writing("data") as y:
            self.device.launch(
                normalization.normalize, self._grid, x, statistics, affine, added, y, relu=relu
            )

    def backward(
        self,
        top: Blobs,
        propagate_down: Sequence[bool],
        bottom: Blobs,
        scale: DeviceLayer | None = None,
        shortcut: Blob | None = None,
        relu: bool = False,
    ) -> None:
        """With a shortcut, that gets its diff too, and the tops may be several copies of one output."""
        x, statistics = _by_channel(bottom[0]).last_data(), self._pair("statistics")
        affine, (learner, first) = self._affine(scale), self._learner(scale)
        dy_parts, sums = [_by_channel(blob).diff() for blob in top], self._pair("sums")
        diffs, add = zip(*map(learner.gradient_target, (first, first + 1)), strict=True)

        def launch(kernel: Kernel, *rest: Argument, **constants: object) -> None:
            self.device.launch(kernel, self._grid, x, statistics, affine, *rest, **constants)

        dy = dy_parts[0]
        if shortcut is not None:
            y = _by_channel(top[0]).last_data() if relu else None
            with _by_channel(shortcut).writing("diff") as dy:
                launch(normalization.gradient_sums, y, dy_parts, dy, sums, diffs, relu=relu, add=add)
            relu = False  # the shortcut's diff has been through it
        elif any(diffs) or (self.uses_batch and propagate_down[0]):
            launch(normalization.gradient_sums, None, dy_parts, None, sums, diffs, relu=relu, add=add)
        if propagate_down[0]:
            batch_sums, inverse_count = sums if self.uses_batch else None, 1 / max(self._grid.rows, 1)
            if self.uses_batch and self.peers:
                self._average_sums_with(self.peers)
                inverse_count = 1.0
            with _by_channel(bottom[0]).writing("diff") as dx:
                launch(normalization.normalize_backward, dy, batch_sums, dx, inverse_count, relu=relu)

    def _learner(self, scale: DeviceLayer | None) -> tuple[DeviceLayer, int]:
        """The layer that has the scale and bias, if there are any, and where among its blobs they start."""
        return (scale, 0) if scale else (self, STATISTICS)

    def _affine(self, scale: DeviceLayer | None) -> list[Buffer]:
        learner, first = self._learner(scale)
        return [blob.device_data for blob in learner.blobs[first:]]

    def _pair(self, name: str) -> list[Buffer]:
        both = self.workspace(name, 2 * self.channels)
        return [both[: self.channels], both[self.channels :]]


@contextmanager
def recording_on_all_ranks(layers: Iterable[object]) -> Iterator[None]:
    norms = [layer for layer in layers if isinstance(layer, BatchNorm)]
    for norm in norms:
        norm.is_recorded_on_all_ranks = True
    try:
        yield
    finally:
        for norm in norms:
            norm.is_recorded_on_all_ranks = False


def _by_channel(blob: Blob) -> Arrangement:
    return blob.arranged(1, 2)
