"""The codecs: round trips, kernels against their oracles, and bytes that are no message."""

import contextlib
import math
import struct
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from paralleltrain.sync.codecs import MessageError, eight_bit, portable, signs, ternary
from tests.support.helpers import assert_identical

SIZES = st.sampled_from([1, 15, 16, 17, 31, 32, 33, 256, 1000, 70_001])
DTYPES = st.sampled_from([torch.float32, torch.float64])
SEEDS = st.integers(0, 999)
DENSITIES = st.sampled_from([0, 0.0001, 0.001, 0.01, 0.1, 0.3, 0.5, 1])
HEADER = struct.Struct("<BQQf")


@contextlib.contextmanager
def plain_torch():
    with (
        mock.patch.object(ternary, "operations_for", return_value=portable),
        mock.patch.object(signs, "operations_for", return_value=portable),
    ):
        yield


def noise(shape, seed, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=dtype)


def random_update(size, density, seed):
    hits = torch.rand(size, generator=torch.Generator().manual_seed(seed)) < density
    if seed % 2:
        hits[[0, -1]] = True
    indices = hits.nonzero().view(-1)
    return ternary.Update(indices, noise(len(indices), seed) < 0, 0.25)


@given(SIZES, DENSITIES, SEEDS)
def test_an_update_survives_in_either_form_and_by_either_implementation(size, density, seed):
    update = random_update(size, density, seed)
    message = ternary.encode(update, size)
    assert_identical(ternary.decode(message, size), update)
    assert len(message) <= HEADER.size + math.ceil(size / 8) + math.ceil(len(update.indices) / 8)
    with plain_torch():
        assert ternary.encode(update, size) == message
        assert_identical(ternary.decode(message, size), update)


def test_the_format_is_as_documented():
    update = ternary.Update(torch.tensor([1, 34, 99]), torch.tensor([False, True, True]), 0.5)
    # Five low bits each (1, 2, 3), and the high parts (0, 1, 3) at bits 0, 2 and 5.
    low = (1 | 2 << 5 | 3 << 10).to_bytes(2, "little")
    assert ternary.encode(update, 100) == HEADER.pack(0, 100, 3, 0.5) + b"\6" + low + b"\x25"
    dense = update._replace(indices=torch.tensor([0, 1, 7]))
    assert ternary.encode(dense, 8) == HEADER.pack(1, 8, 3, 0.5) + b"\6\x83"


def test_a_sparse_hit_takes_thirteen_bits():
    update = random_update(1_000_000, 0.001, 0)
    assert 8 * len(ternary.encode(update, 1_000_000)) / len(update.indices) < 13.3


@given(SIZES, DTYPES, st.lists(st.sampled_from([0, 1e-3, 0.3, 1, 50]), max_size=8), SEEDS)
def test_sent_plus_residual_is_the_total_across_switches_of_form(size, dtype, scales, seed):
    total, residual, received = torch.zeros(3, size, dtype=dtype)
    for turn, scale in enumerate([0, 50, *scales]):
        # Eighths add up exactly.
        change = (noise(size, seed + turn, dtype) * scale * 8).round() / 8
        total += change
        before = residual.add_(change).clone()
        update = ternary.beyond(residual, 2.0 ** (turn % 3 * 4))
        update._replace(quantum=-update.quantum).add_to(residual)
        ternary.decode(ternary.encode(update, size), size).add_to(received)
        assert_identical(before - residual, before.sign() * (before.abs() >= update[2]) * update[2])
        assert_identical(received + residual, total)


@given(SIZES, DTYPES, DENSITIES.filter(bool), st.sampled_from([0, 1, 1e6]), SEEDS)
def test_the_largest_are_those_of_a_stable_sort(size, dtype, density, fineness, seed):
    base = noise(size, seed + 1, dtype).round()
    values = base + (noise(size, seed, dtype) * fineness).round() / 4
    differences = values - base
    order = differences.abs().argsort(descending=True, stable=True)[: math.ceil(density * size)]
    expected = order[differences[order] != 0].sort().values

    update, threshold = ternary.largest(values, base, density)

    assert_identical(update[:2], (expected, differences[expected] < 0))
    sizes = differences[expected].abs() if len(expected) else torch.zeros(1)
    assert (update.quantum, threshold) == pytest.approx((sizes.mean().item(), sizes.min().item()))
    added, expected_sum = base.clone(), base.clone()
    update.add_to(added)
    with plain_torch():
        assert_identical(ternary.largest(values, base, density), (update, threshold))
        update.add_to(expected_sum)
    assert_identical(added, expected_sum)


@st.composite
def damaged(draw, message):
    data = bytearray(message)
    for _ in range(draw(st.integers(0, 3))):
        data[draw(st.integers(0, len(data) - 1))] ^= draw(st.integers(1, 255))
    cut, extra = draw(st.sampled_from([(0, 0), (0, 0), (0, 0), (1, 0), (9, 0), (0, 1)]))
    return draw(st.sampled_from([bytes(data[: len(data) - cut] + bytes(extra)), bytes(data[::-1])]))


def outcome(decode):
    try:
        return decode()
    except MessageError:
        return None


@settings(max_examples=400)
@given(st.sampled_from([1, 17, 300]), DENSITIES, SEEDS, st.data())
def test_any_bytes_give_an_update_within_bounds_or_a_clean_error(size, density, seed, data):
    sound = ternary.encode(random_update(size, density, seed), size)
    body = st.binary(min_size=len(sound) - HEADER.size, max_size=len(sound) - HEADER.size)
    message = data.draw(damaged(sound) | st.binary() | body.map(sound[: HEADER.size].__add__))
    update = outcome(lambda: ternary.decode(message, size))
    with plain_torch():
        assert_identical(outcome(lambda: ternary.decode(message, size)), update)
    if update is not None:
        assert set(update.indices.tolist()) <= set(range(size))
        assert len(update.indices.unique()) == len(update.negative)
        assert math.isfinite(update.quantum)


@pytest.mark.parametrize(
    ("message", "problem"),
    [
        (b"", "must have 21 bytes"),
        (HEADER.pack(1, 10, 1, 1) + b"\0\1", "must have 24 bytes, but is 23"),
        (HEADER.pack(1, 10, 1, 1) + b"\0\1\0\0", "must have 24 bytes, but is 25"),
        (HEADER.pack(1, 10, 1, 1) + b"\0\0\4", "not below 10"),
        (HEADER.pack(0, 10, 1, 1) + b"\0\7\2", "not below 10"),
        (HEADER.pack(0, 10, 2, 1) + b"\0\5\3", "out of order"),
        (HEADER.pack(1, 10, 1, 1) + b"\0\3\0", "names 1 hits, but holds 2"),
        (HEADER.pack(0, 11, 0, 1), "0 of 11 elements"),
        (HEADER.pack(0, 10, 2**63, 1), "where there are 10"),
        (HEADER.pack(7, 10, 0, 1), "form 7"),
        (HEADER.pack(0, 10, 0, math.nan), "quantum nan"),
    ],
)
def test_a_bad_message_is_named(message, problem):
    with pytest.raises(MessageError, match=problem):
        ternary.decode(message, 10)


@given(st.lists(st.tuples(st.integers(1, 5), st.integers(1, 70)), max_size=3), DTYPES, SEEDS)
def test_signs_decode_to_each_rows_means_and_the_rest_is_kept(shapes, dtype, seed):
    matrices = [noise(shape, seed, dtype) for shape in shapes]
    carried = [noise(shape, seed + 1, dtype) for shape in shapes]
    for implementation in (contextlib.nullcontext, plain_torch):
        residuals = [each.clone() for each in carried]
        decoded = [torch.zeros_like(each) for each in matrices]
        with implementation():
            signs.add_decoded(signs.encode(matrices, residuals), decoded)
        for matrix, before, after, result in zip(
            matrices, carried, residuals, decoded, strict=True
        ):
            torch.testing.assert_close(result + after, matrix + before)
            for row, got in zip(matrix + before, result, strict=True):
                expected = torch.where(row < 0, row[row < 0].mean(), row[row >= 0].mean())
                torch.testing.assert_close(got.float(), expected.float())


@given(SIZES | st.just(0), DTYPES, st.sampled_from([0, 1e-42, 1e-6, 1, 1e30]), SEEDS)
def test_bytes_round_to_half_a_level_and_the_rest_is_kept(size, dtype, scale, seed):
    values = noise(size, seed, dtype) * scale
    values[::3] = 0
    rest = values.clone()
    decoded = eight_bit.decode(eight_bit.take(rest), values)
    assert_identical(rest, values - decoded)
    assert not decoded[::3].any()
    for block, error in zip(values.split(256), rest.split(256), strict=True):
        assert not size or error.abs().max() <= block.abs().max() / 253 + 1e-38


@settings(max_examples=200)
@given(st.data())
def test_any_bytes_give_finite_dense_values_or_a_clean_error(data):
    values, target = noise((3, 5), 0), torch.zeros(3, 5)
    message = data.draw(damaged(signs.encode([values], [torch.zeros(3, 5)])) | st.binary())
    try:
        signs.add_decoded(message, [target])
    except MessageError:
        assert not target.any()
    assert target.isfinite().all()

    message = data.draw(damaged(eight_bit.take(values.view(-1))) | st.binary())
    decoded = outcome(lambda: eight_bit.decode(message, values.view(-1)))
    assert decoded is None or (decoded.shape == (15,) and decoded.isfinite().all())


def test_what_float32_cannot_hold_is_refused_before_it_is_sent():
    huge = torch.full((4,), 1e300, dtype=torch.float64)
    with pytest.raises(FloatingPointError, match="too large"):
        ternary.largest(huge, torch.zeros_like(huge), 1)
    with pytest.raises(FloatingPointError, match="too large"):
        eight_bit.take(huge)
    with pytest.raises(FloatingPointError, match="too large"):
        signs.encode([huge[None]], [torch.zeros_like(huge[None])])
