# type: ignore
"""Whole-array NumPy versions of the kernels."""

import numpy as np

from hal.plugin import Tensor, host_view


def R(t):
    return host_view(t).reshape(t.shape[0], int(np.prod(t.shape[1:])))


def W(a):
    return a.astype(np.float64) if a.dtype.kind in "fV" else a


def seqs(offsets):
    o = host_view(offsets)
    n = np.diff(o)
    s = np.repeat(np.arange(len(n)), n)
    return o, n, s, np.arange(o[-1]) - o[s]


def checked(ids, limit):
    ids = host_view(ids)
    bad = (ids < 0) | (ids >= limit)
    if bad.any():
        raise IndexError(f"id {ids[bad.argmax()]} is out of range [0, {limit})")
    return ids.astype(np.int64)


def red(f, x, o, n):
    out = np.zeros((len(n), x.shape[1]), x.dtype)
    out[n > 0] = f.reduceat(x, o[:-1][n > 0], axis=0)
    return out


def copy_rows(c, x, offsets, starts, step, out):
    _, _, s, j = seqs(offsets)
    R(out)[:] = R(x)[(s if starts is None else host_view(starts)[s]) + step * j - (step < 0)]


def pad_rows(c, x, offsets, pad, left, out):
    _, n, s, j = seqs(offsets)
    y = host_view(out).reshape(*out.shape[:2], -1)
    y[:] = host_view(pad).reshape(-1) if isinstance(pad, Tensor) else pad
    j = j + (y.shape[1] - n[s]) * left
    keep = (j >= 0) & (j < y.shape[1])
    y[s[keep], j[keep]] = R(x)[keep]


def window_rows(c, x, offsets, start, pad, out):
    _, n, s, j = seqs(offsets)
    y = host_view(out).reshape(*out.shape[:2], -1)
    y[:] = pad
    k = j[:, None] + start + np.arange(y.shape[1])
    r, w = np.nonzero((k >= 0) & (k < n[s][:, None]))
    y[r, w] = R(x)[r + start + w]


def gather(c, table, ids, out):
    R(out)[:] = R(table)[checked(ids, table.shape[0])]


def pool(x, offsets, mode, pad, index, out):
    o, n, s, _ = seqs(offsets)
    if mode in ("max", "min"):
        y = red(np.maximum if mode == "max" else np.minimum, x, o, n)
        if index is not None:
            rows = np.where((x == y[s]) | (x != x), np.arange(len(x))[:, None], len(x))
            R(index)[:] = np.where(n[:, None], red(np.minimum, rows, o, n), -1)
    elif mode == "logsumexp":
        m = red(np.maximum, x, o, n)
        m[~np.isfinite(m)] = 0
        y = m + np.log(red(np.add, np.exp(x - m[s]), o, n))
    else:
        y = red(np.add, x if x.dtype.kind == "f" else x.astype(out.dtype), o, n)
        if mode != "sum":
            y /= (n if mode == "mean" else np.sqrt(n))[:, None]
    R(out)[:] = y
    R(out)[n == 0] = pad


def sequence_pool(c, x, offsets, mode, pad, index, out):
    pool(W(R(x)), offsets, mode, pad, index, out)


def embedding_pool(c, table, ids, weights, offsets, mode, index, out):
    x = W(R(table)[checked(ids, table.shape[0])])
    pool(x if weights is None else x * W(R(weights)), offsets, mode, 0, index, out)


def sequence_softmax(c, x, offsets, log, out):
    o, n, s, _ = seqs(offsets)
    x = W(R(x))
    m = red(np.maximum, x, o, n)
    m[m == -np.inf] = 0
    x = x - m[s]
    t = red(np.add, np.exp(x), o, n)
    t[t == 0] = 1
    R(out)[:] = x - np.log(t)[s] if log else np.exp(x) / t[s]


def sequence_softmax_grad(c, y, grad, offsets, log, out):
    o, n, s, _ = seqs(offsets)
    y, g = W(R(y)), W(R(grad))
    t = red(np.add, g if log else g * y, o, n)[s]
    R(out)[:] = g - np.exp(y) * t if log else y * (g - t)


def sequence_pool_grad(c, grad, offsets, mode, saved, out):
    _, n, s, j = seqs(offsets)
    g, n, j = W(R(grad))[s], n[s][:, None], j[:, None]
    if mode in ("mean", "sqrt"):
        g = g / (n if mode == "mean" else np.sqrt(n))
    elif mode == "scale":
        g = g * W(R(saved))
    elif mode == "index":
        g = np.where(R(saved)[s] == np.arange(len(s))[:, None], g, 0)
    else:
        g = np.where(j == (0 if mode == "first" else n - 1), g, 0)
    R(out)[:] = g


def operands(x, y):
    y = host_view(y).reshape(-1, 1) if isinstance(y, Tensor) else np.reshape(y, (1, 1))
    x = host_view(x).reshape(len(y), -1)
    return [a.astype("f4") if a.dtype.name in ("float16", "bfloat16") else a for a in (x, y)]


def add(c, x, y, alpha, out):
    x, y = operands(x, y)
    host_view(out).reshape(x.shape)[:] = x + alpha * y


def multiply(c, x, y, out):
    x, y = operands(x, y)
    host_view(out).reshape(x.shape)[:] = x * y


def matmul(c, a, b, ta, tb, out):
    a, b = (host_view(t).astype("f8" if t.dtype == "f8" else "f4", copy=False) for t in (a, b))
    host_view(out)[:] = (a.T if ta else a) @ (b.T if tb else b)


def group_ids(c, ids, offsets, order):
    o = host_view(offsets)
    o[:], host_view(order)[:] = 0, 0
    ids = checked(ids, len(o) - 1)
    o[1:] = np.bincount(ids, minlength=len(o) - 1).cumsum()
    host_view(order)[:] = np.argsort(ids, kind="stable")


def find_tokens(c, x, tokens, out):
    host_view(out).reshape(-1)[:] = np.isin(host_view(x).reshape(-1), host_view(tokens))
