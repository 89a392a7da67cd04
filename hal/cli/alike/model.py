"""One vector for each file, from the same code on every place."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

import hal
from hal.cli.alike.corpus import VOCABULARY, Document

WIDTH = 128
BATCH_LINES, BATCH_WORDS = 1 << 16, 1 << 20
_SHARPNESS = 0.25  # how much more a line of rare words weighs
_BLOCK = 256  # files that are compared with all others at a time

Floats = NDArray[np.float32]


class Weights(NamedTuple):
    table: Floats  # a random vector for each word: files that share words point the same way
    rarity: Floats  # each word's inverse document frequency


def fit(documents: Sequence[Document]) -> Weights:
    files_with = np.zeros(VOCABULARY)
    for document in documents:
        files_with[document.words] += 1  # once, however often the word stands in the file
    rarity = np.log((len(documents) + 1) / np.maximum(files_with, 1))
    table = np.random.default_rng(0).standard_normal((VOCABULARY, WIDTH), np.float32)
    return Weights(table, rarity.astype(np.float32))


class Model:
    def __init__(self, weights: Weights, place: hal.Place) -> None:
        self.place = place
        self.table = hal.tensor(weights.table, place=place)
        self.rarity = hal.tensor(weights.rarity, place=place)

    def embed(self, batch: Sequence[Document]) -> Floats:
        """A unit vector for each file."""
        lines_per_file = [len(document.lengths) for document in batch]
        words_per_line = np.concatenate([document.lengths for document in batch])
        lod = hal.LoD.from_lengths([lines_per_file, words_per_line])
        words = hal.tensor(np.concatenate([d.words for d in batch]), lod, self.place, "int32")

        rarity = hal.ops.gather(self.rarity, words)
        lines = hal.ops.embedding_pool(self.table, words, "sqrt", weights=rarity)
        scores = hal.ops.multiply(hal.ops.sequence_pool(rarity, "mean"), _SHARPNESS)
        attention = hal.ops.sequence_softmax(scores)
        files = hal.ops.sequence_pool(hal.ops.multiply(lines, attention), "sum").numpy()

        unit: Floats = files / np.linalg.norm(files, axis=1, keepdims=True)
        return unit


def batches(documents: Sequence[Document]) -> Iterator[Sequence[Document]]:
    """Runs of whole files, so that a device's memory need not grow with the folder."""
    start = lines = words = 0
    for stop, document in enumerate(documents, 1):
        lines, words = lines + len(document.lengths), words + len(document.words)
        if lines >= BATCH_LINES or words >= BATCH_WORDS or stop == len(documents):
            yield documents[start:stop]
            start, lines, words = stop, 0, 0


def most_alike(vectors: Floats, count: int) -> list[tuple[int, int, float]]:
    """Pairs of a file and its nearest, with their cosine: the closest first, each file once."""
    candidates = []
    for start in range(0, len(vectors) if len(vectors) > 1 else 0, _BLOCK):
        cosines = vectors[start : start + _BLOCK] @ vectors.T
        np.fill_diagonal(cosines[:, start:], -np.inf)
        for row, nearest in enumerate(cosines.argmax(1).tolist()):
            first, second = sorted((start + row, nearest))
            candidates.append((first, second, round(float(cosines[row, nearest]), 4)))
    pairs, used = [], set[int]()
    for pair in sorted(candidates, key=lambda pair: (-pair[2], pair)):
        if used.isdisjoint(pair[:2]):
            pairs.append(pair)
            used.update(pair[:2])
    return pairs[:count]
