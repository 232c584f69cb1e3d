"""What the layers that bring batches from the host share."""

import logging
from typing import ClassVar, Generic

from google.protobuf.message import Message

from dcaffe.core.layer import Blobs, DeviceLayer, Position
from dcaffe.core.storage import rearrange
from dcaffe.data.batches import PLACEMENT_FIELDS, AnyBatch, Batch, Rows
from dcaffe.data.loader import ImageLoader
from dcaffe.data.prefetch import Loader
from dcaffe.data.reader import BatchReader
from dcaffe.devices.buffer import INT32, UINT8
from dcaffe.formats.upgrade_v0 import TRANSFORM_FIELDS
from dcaffe.kernels import Grid
from dcaffe.kernels.transformation import MOST_INTERLEAVED, transform

logger = logging.getLogger(__name__)


class Source(DeviceLayer, Generic[AnyBatch]):
    """Each pass sends one block of memory to the device, where `forward` spreads it over the tops."""

    bottom_counts = range(1)

    batch_size: int

    @property
    def record_count(self) -> int:
        raise NotImplementedError

    def _connect(self) -> None:
        self._inlet = self.device.inlet()
        self._staged = self.device.allocate(0, UINT8)

    def _make_room(self, nbytes: int) -> None:
        if nbytes > self._staged.size:
            self._staged = self.device.allocate(nbytes + nbytes // 128 * 16, UINT8)
            self.revision.number += 1

    def _send(self, batch: AnyBatch) -> None:
        self._make_room(batch.memory.size)
        self._inlet.send(batch.memory, self._staged)

    def _spread_rows(self, top: Blobs) -> None:
        """The `forward` of a batch of `Rows`."""
        values = self._staged.view(self.device.float_type)
        for blob, part in zip(top, Rows.parts([blob.shape for blob in top]), strict=True):
            rearrange(self.device, values[part], blob.layout.plain, blob.device_data, blob.layout)


class PrefetchedSource(Source[AnyBatch]):
    """A thread loads this rank's batches ahead of the passes."""

    @property
    def record_count(self) -> int:
        return len(self._loader)

    def seek(self, position: Position) -> None:
        group = position.group
        self.reader.seek(position.passes * self.batch_size, group.rank, group.size, position.seed)

    def _start(self, loader: Loader[AnyBatch]) -> AnyBatch:
        """Return a first batch, for its shapes."""
        self._connect()
        self._loader, self.batch_size = loader, loader.batch_size
        self.reader = BatchReader(loader, self._inlet.allocate)
        batch = self.reader.peek()
        self._make_room(batch.memory.size)
        return batch


class ImageSource(PrefetchedSource[Batch]):
    """Images and labels. Pixels reach the device as they were decoded, and are transformed there."""

    top_counts = range(2, 3)
    ignored_fields: ClassVar[tuple[str, ...]] = tuple(TRANSFORM_FIELDS)

    def _read_from(self, loader: ImageLoader, settings: Message, top: Blobs) -> None:
        for field, _ in settings.ListFields():
            if field.name in self.ignored_fields:
                logger.warning(
                    'Layer "%s" ignores %s, as Caffe does. To use it, move it into transform_param',
                    self.param.name,
                    field.name,
                )
        self._transformation = loader.transformation
        self._adapt(self._start(loader), top)
        logger.debug("output data size: %s", ",".join(map(str, top[0].shape)))

    def prepare(self, top: Blobs) -> None:
        batch = self.reader.take()
        if batch.shape != self._shape or batch.pixel_type != self._pixel_type:
            self._adapt(batch, top)
        self._send(batch)

    def _adapt(self, batch: Batch, top: Blobs) -> None:
        """Get ready for batches of this kind."""
        self._shape, self._pixel_type = batch.shape, batch.pixel_type
        mean = self._transformation.mean(batch.shape[1])
        self._mean = None if mean is None else self.device.constant(mean)
        self.reshape([], top)
        self.revision.number += 1

    def reshape(self, bottom: Blobs, top: Blobs) -> None:
        top[0].reshape(*self._shape)
        for labels in top[1:]:
            labels.reshape(self.batch_size)

    def forward(self, bottom: Blobs, top: Blobs) -> None:
        images, channels, height, width = self._shape
        interleaved = channels if channels <= MOST_INTERLEAVED else 1
        with (top[0].as_stored() if interleaved > 1 else top[0].arranged()).writing("data") as data:
            self.device.launch(
                transform,
                Grid((images, channels // interleaved, height), width),
                self._staged.view(self._pixel_type),
                self._staged.view(INT32),
                self._mean,
                data,
                top[1].device_data if len(top) > 1 else None,
                interleaved=interleaved,
                placement_pitch=PLACEMENT_FIELDS,
                mean_per_pixel=self._transformation.mean_image is not None,
                scale=self._transformation.param.scale,
            )
