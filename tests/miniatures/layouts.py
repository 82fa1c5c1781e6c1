"""Quantises one matrix into each published layout.

Each function takes FP32 weights [N, K] and a RandomState. It returns the module's tensors, by the
last part of their names, and the FP32 weights that those stand for. Scales get random slack, so
that no two are alike and one read from the wrong place shows.
"""

import ml_dtypes
import numpy as np

BF16, FP8, FP4 = ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float4_e2m1fn
F32 = np.float32
AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]


def peaks(weights, rows, columns):
    """The largest magnitude in each tile, and never zero."""
    by_rows = np.maximum.reduceat(np.abs(weights), range(0, len(weights), rows), axis=0)
    tiles = np.maximum.reduceat(by_rows, range(0, weights.shape[1], columns), axis=1)
    return np.maximum(tiles, F32(1e-3))


def spread(scales, shape, rows, columns):
    """A scale for each weight, from one for each tile."""
    return scales.astype(F32).repeat(rows, 0).repeat(columns, 1)[: shape[0], : shape[1]]


def slack(scales, random, most):
    return scales * random.uniform(1, most, scales.shape).astype(F32)


def to_fp8(values):
    return np.clip(values, -448, 448).astype(FP8)


def fp8(weights, random, tile=(None, None), name="weight_scale", scale_dtype=F32):
    """A side of `tile` that is None spans the matrix."""
    sides = [side or whole for side, whole in zip(tile, weights.shape, strict=True)]
    scales = slack(peaks(weights, *sides) / 448, random, 2).astype(scale_dtype)
    each = spread(scales, weights.shape, *sides)
    codes = to_fp8(weights / each)
    published = scales if any(tile) else scales.reshape(())
    return {"weight": codes, name: published}, codes.astype(F32) * each


def fp8_when_converted(weights, _random):
    """BF16 weights, and what --quantization fp8 makes of them."""
    scales = np.maximum(np.abs(weights).max(1, keepdims=True), F32(1e-10)) * (1 / F32(448))
    return {"weight": weights.astype(BF16)}, to_fp8(weights / scales).astype(F32) * scales


def pack_words(codes, order=range(8)):
    """Eight neighbours in a row to an int32, from its low end in `order`."""
    padded = np.pad(codes.astype(np.uint32), [(0, 0), (0, -codes.shape[1] % 8)])
    words = sum(padded[:, column::8] << np.uint32(4 * at) for at, column in enumerate(order))
    return words.view(np.int32)


def int4(weights, random, group, scale_dtype, symmetric):
    group = group or weights.shape[1]
    scales = slack(peaks(weights, 1, group) / 7, random, 1.3).astype(scale_dtype)
    zeros = np.full(scales.shape, 8) if symmetric else random.randint(6, 11, scales.shape)
    each, zero = (spread(part, weights.shape, 1, group) for part in (scales, zeros))
    codes = np.clip(np.rint(weights / each) + zero, 0, 15)
    return codes, scales, zeros, (codes - zero) * each


def awq(weights, random, group=128):
    codes, scales, zeros, values = int4(weights, random, group, np.float16, symmetric=False)
    packed = {"qweight": pack_words(codes.T, AWQ_ORDER), "qzeros": pack_words(zeros.T, AWQ_ORDER)}
    return packed | {"scales": scales.T}, values


def packed_int4(weights, random, group, symmetric=True):
    codes, scales, zeros, values = int4(weights, random, group, BF16, symmetric)
    tensors = {
        "weight_packed": pack_words(codes),
        "weight_scale": scales,
        "weight_shape": np.array(weights.shape, np.int64),
    }
    return tensors | ({} if symmetric else {"weight_zero_point": pack_words(zeros.T).T}), values


def pack_fp4(values):
    """The codes, two to a byte, and their values."""
    rounded = np.clip(values, -6, 6).astype(FP4)
    codes = rounded.view(np.uint8)
    return codes[..., ::2] | codes[..., 1::2] << 4, rounded.astype(F32)


def nvfp4(weights, random, compressed_tensors=False):
    overall = slack(peaks(weights, *weights.shape) / (6 * 448), random, 4)
    inverse = 1 / overall
    overall = 1 / inverse if compressed_tensors else overall
    scales = to_fp8(peaks(weights, 1, 16) / (6 * overall))
    each = spread(scales, weights.shape, 1, 16)
    codes, values = pack_fp4(weights / (each * overall))
    if compressed_tensors:
        tensors = {"weight_packed": codes, "weight_global_scale": inverse.reshape(1)}
    else:
        tensors = {"weight": codes, "weight_scale_2": overall.reshape(())}
    return tensors | {"weight_scale": scales}, values * each * overall


def mxfp4(weights, random):
    """One of gpt-oss's experts; a checkpoint stacks them."""
    exponents = np.rint(np.log2(slack(peaks(weights, 1, 32) / 6, random, 2)))
    each = spread(2**exponents, weights.shape, 1, 32)
    codes, values = pack_fp4(weights / each)
    blocks = codes.reshape(len(weights), -1, 16)
    return {"blocks": blocks, "scales": (exponents + 127).astype(np.uint8)}, values * each
