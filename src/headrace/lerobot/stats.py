"""The statistics by which LeRobot normalises a feature, gathered an episode at a time."""

import numpy as np
from PIL import Image

from headrace.codec import Array, Arrays

_QUANTILES = {f"q{percent:02}": percent / 100 for percent in (1, 10, 50, 90, 99)}
_SAMPLE_SIZE = 2**20  # numbers


class NumberStats:
    """For each element. Exact, except that beyond `_SAMPLE_SIZE` the quantiles are of a uniform sample of frames."""

    def __init__(self) -> None:
        self._count = 0
        self._mean, self._squares, self._min, self._max = map(np.array, (0.0, 0.0, np.inf, -np.inf))
        self._sample: list[Array] = []
        self._sampled, self._share, self._random = 0, 1.0, np.random.default_rng(0)

    def add(self, values: Array) -> Arrays:
        """Takes in an episode [T, ...], and returns its own statistics."""
        rows = values.astype(np.float64).reshape(len(values), *values.shape[1:] or (1,))
        own = _described(rows)
        shift, weight = own["mean"] - self._mean, len(rows) / (self._count + len(rows))
        self._squares = self._squares + own["std"] ** 2 * len(rows) + shift**2 * self._count * weight
        self._mean, self._count = self._mean + shift * weight, self._count + len(rows)
        self._min, self._max = np.minimum(self._min, own["min"]), np.maximum(self._max, own["max"])
        self._sample.append(rows[self._random.random(len(rows)) < self._share])
        self._sampled += len(self._sample[-1])
        while self._sampled > max(_SAMPLE_SIZE // rows[0].size, 1000):
            self._sample = [np.concatenate(self._sample)[self._random.random(self._sampled) < 0.5]]
            self._sampled, self._share = len(self._sample[0]), self._share / 2
        return own

    def total(self) -> Arrays:
        exact = {"min": self._min, "max": self._max, "mean": self._mean, "std": np.sqrt(self._squares / self._count)}
        return _described(np.concatenate(self._sample)) | exact | {"count": np.array([self._count])}


class ImageStats:
    """For each channel, as [3, 1, 1], with pixels scaled to [0, 1]."""

    def __init__(self) -> None:
        self._count, self._histogram = 0, np.zeros((3, 256))

    def add(self, values: Array) -> Arrays:
        """Takes in an episode [T, H, W, 3], and returns its own statistics."""
        own = ImageStats()
        for image in values:
            own._histogram += np.reshape(Image.fromarray(image).histogram(), (3, 256))
        own._count = len(values)
        self._count, self._histogram = self._count + own._count, self._histogram + own._histogram
        return own.total()

    def total(self) -> Arrays:
        levels, shares = np.arange(256) / 255, self._histogram / self._histogram[0].sum()
        mean, seen = shares @ levels, shares > 0
        stats = {"min": levels[seen.argmax(1)], "max": levels[255 - seen[:, ::-1].argmax(1)], "mean": mean}
        stats["std"] = np.sqrt((shares * (levels - mean[:, None]) ** 2).sum(1))
        stats |= {name: levels[(shares.cumsum(1) >= share).argmax(1)] for name, share in _QUANTILES.items()}
        return {name: value.reshape(3, 1, 1) for name, value in stats.items()} | {"count": np.array([self._count])}


def _described(rows: Array) -> Arrays:
    stats = {"min": rows.min(0), "max": rows.max(0), "mean": rows.mean(0), "std": rows.std(0)}
    quantiles = zip(_QUANTILES, np.quantile(rows, list(_QUANTILES.values()), axis=0), strict=True)
    return stats | dict(quantiles) | {"count": np.array([len(rows)])}
