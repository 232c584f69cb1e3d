"""Accuracy."""

from dcaffe.core.layer import Blobs, WithoutGradient, register_layer, require
from dcaffe.kernels import classification
from dcaffe.layers.scored import ClassifierLayer


@register_layer("Accuracy")
class Accuracy(WithoutGradient, ClassifierLayer):
    """How often the label is among the `top_k` best scores. A second top gets that for each class."""

    top_counts = range(1, 3)

    @property
    def ignored_label(self) -> int | None:
        param = self.param.accuracy_param
        return param.ignore_label if param.HasField("ignore_label") else None

    def reshape(self, bottom: Blobs, top: Blobs) -> None:
        param = self.param.accuracy_param
        self.shape_predictions(bottom, top, param.axis)
        classes = self.grid.channels
        require(param.top_k <= classes, f"top_k is {param.top_k}, but there are only {classes} classes")
        for blob in top[1:]:
            blob.reshape(classes)

    def forward(self, bottom: Blobs, top: Blobs) -> None:
        param = self.param.accuracy_param
        labels, (hits, counted) = bottom[1].arranged().data(), self.row_results
        self.device.launch(
            classification.top_k_hits,
            self.grid,
            self.by_class(bottom[0]).data(),
            labels,
            hits,
            counted,
            self.fault,
            self.grid.channels,
            top_k=param.top_k,
            ignore=self.ignored_label,
        )
        self.average(top[0])
        for blob in top[1:]:
            kernel = classification.mean_score_by_class
            self.device.launch(kernel, self.grid, hits, counted, labels, blob.device_data)
