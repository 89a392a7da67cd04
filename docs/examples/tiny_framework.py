"""A framework in a page: it trains a bag-of-embeddings text classifier on any place.

python tiny_framework.py [PLACE]
"""

import sys
import zlib

import numpy as np

import hal
from hal import ops

VOCABULARY, WIDTH = 1024, 16

LABELS = ["weather", "cooking", "sport"]
TRAINING = [
    ("heavy rain and wind tonight", 0),
    ("sun in the morning then cloud", 0),
    ("snow and frost on the hills with a cold wind", 0),
    ("fry the onion in butter", 1),
    ("bake the bread and add salt", 1),
    ("stir flour and sugar into the melted butter", 1),
    ("the striker scored a late goal", 2),
    ("our team won the match", 2),
    ("a penalty in the final gave the team a goal", 2),
]
UNSEEN = ["cold rain and frost", "butter and salt the onion", "the striker won a penalty"]


def descend(context, parameter, gradient, rate):
    """The framework's own kernel. A tuned one could take its key on any backend."""
    ops.add(parameter, gradient, alpha=-rate, out=parameter)


class Classifier:
    def __init__(self, classes, place=None):
        self.classes = classes
        random = np.random.default_rng(0)
        self.table = hal.tensor(random.normal(0, 0.1, (VOCABULARY, WIDTH)), None, place, "float32")
        self.place = self.table.place
        self.weights = hal.tensor(random.normal(0, 0.5, (WIDTH, classes)), None, place, "float32")
        hal.kernels.register(
            "descend", self.place.backend, dtypes=["float32"], writes=(0,), replace=True
        )(descend)

    def encode(self, texts):
        ids = [[zlib.crc32(word.encode()) % VOCABULARY for word in text.split()] for text in texts]
        return hal.ragged(ids, self.place, "int64")

    def forward(self, ids):
        """Each example's features, and its log-probabilities as one sequence."""
        features = ops.embedding_pool(self.table, ids, "mean")
        scores = ops.matmul(features, self.weights).reshape(-1)
        per_example = hal.LoD.from_lengths([[self.classes] * len(ids)])
        return features, ops.sequence_softmax(scores.with_lod(per_example), log=True)

    def step(self, ids, labels, rate):
        """One update. Returns the loss before it, as a tensor, so that nothing waits."""
        features, log_p = self.forward(ids)
        d_log_p = -np.eye(self.classes)[labels].ravel() / len(labels)
        d_log_p = hal.tensor(d_log_p, log_p.lod, self.place, "float32")
        d_scores = ops.sequence_softmax_grad(log_p, d_log_p, log=True).reshape((-1, self.classes))
        d_weights = ops.matmul(features, d_scores, transpose_a=True)
        d_features = ops.matmul(d_scores, self.weights, transpose_b=True)
        d_table, _ = ops.embedding_pool_grad(self.table, ids, d_features, "mean")
        hal.kernels.call("descend", self.weights, d_weights, rate)
        hal.kernels.call("descend", self.table, d_table, rate)
        return ops.sequence_pool(ops.multiply(log_p, d_log_p).with_lod([[0, log_p.size]]), "sum")

    def predict(self, texts):
        _, log_p = self.forward(self.encode(texts))
        return log_p.numpy().reshape(-1, self.classes).argmax(axis=1)


def train(place=None, steps=80):
    """The trained model, and the loss at each step."""
    model = Classifier(len(LABELS), place)
    ids, labels = model.encode(text for text, _ in TRAINING), [label for _, label in TRAINING]
    losses = [model.step(ids, labels, rate=1.0) for _ in range(steps)]
    return model, [loss.numpy().item() for loss in losses]


if __name__ == "__main__":
    model, losses = train(*sys.argv[1:2])
    print(f"{model.place}: the loss fell from {losses[0]:.3f} to {losses[-1]:.3f}")
    for text, label in zip(UNSEEN, model.predict(UNSEEN), strict=True):
        print(f"{LABELS[label]:8} {text}")
