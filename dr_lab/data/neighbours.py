"""Approximate nearest neighbours among millions of vectors, by random projection trees."""

from collections.abc import Iterator

import numpy as np

LEAF = 512
CHUNK = 4096


def nearest(vectors: np.ndarray, groups: np.ndarray, trees: int, rng: np.random.Generator) -> np.ndarray:
    """For each of the int8 vectors, all of one length, a near one from another group; -1 if it met none."""
    neighbour = np.full(len(vectors), -1)
    best = np.full(len(vectors), -np.inf, np.float32)
    for _ in range(trees if len(vectors) > LEAF else 1):
        for leaf in _leaves(vectors, np.arange(len(vectors)), rng):
            in_leaf, group = vectors[leaf].astype(np.float32), groups[leaf]
            likeness = in_leaf @ in_leaf.T.copy()  # of small integers, so exact on any number of threads
            likeness[group[:, None] == group] = -np.inf
            closest = likeness.argmax(1)
            top = likeness[np.arange(len(leaf)), closest]
            better = top > best[leaf]
            neighbour[leaf[better]], best[leaf[better]] = leaf[closest[better]], top[better]
    return neighbour


def _leaves(vectors: np.ndarray, rows: np.ndarray, rng: np.random.Generator) -> Iterator[np.ndarray]:
    """Halves the rows along the line through two of them, again and again. Near vectors mostly stay together."""
    if len(rows) > LEAF:
        one, other = vectors[rng.choice(rows, 2, replace=False)].astype(np.float32)
        chunks = np.split(rows, range(CHUNK, len(rows), CHUNK))
        along = np.concatenate([vectors.take(chunk, 0).astype(np.float32) @ (one - other) for chunk in chunks])
        lower = along < np.median(along)
        if not lower.any():  # equal vectors
            lower[::2] = True
        yield from _leaves(vectors, rows[lower], rng)
        yield from _leaves(vectors, rows[~lower], rng)
    elif len(rows):
        yield rows
