"""Mask bits: exactly against Philox, and statistically."""

import math

import numpy as np
import pytest
import torch
from scipy import stats

import fastreg
from tests.support import all_dtypes, assert_close, in_form

WORD = 2**32 - 1
SIGNIFICANCE = 1e-6


def philox(counter, key):
    """Philox4x32-10, on integers or on arrays of uint64."""
    (a, b, c, d), (k0, k1) = counter, key
    for _ in range(10):
        left, right = a * 0xD2511F53, c * 0xCD9E8D57
        a, b, c, d = (right >> 32) ^ b ^ k0, right & WORD, (left >> 32) ^ d ^ k1, left & WORD
        k0, k1 = (k0 + 0x9E3779B9) & WORD, (k1 + 0xBB67AE85) & WORD
    return a, b, c, d


def expected_bits(seed, stream, count, p, first_byte=0):
    """The rule in docs/architecture.md."""
    index = np.arange(first_byte, first_byte + math.ceil(count / 8), dtype=np.uint64)
    counter = (index * 0 + (stream & WORD), index * 0 + (stream >> 32), index & WORD, index >> 32)
    words = np.stack(philox(counter, (seed & WORD, seed >> 32)), 1)
    halves = np.stack([words & 0xFFFF, words >> 16], 2).reshape(-1, 8)
    dither = np.bitwise_xor.reduce(words, 1, keepdims=True) & 0xFFFF
    kept = (halves << 16 | dither) >= round(p * 2**32)
    return torch.tensor(np.packbits(kept.flatten()[:count], bitorder="little"))


def kernel_bits(x, seed, stream, p):
    key = torch.tensor(np.array([seed, stream], np.uint64).view(np.int64))
    return torch.ops.fastreg._dropout_forward(
        x, None, None, key, None, False, [0], "none", 0, p, 0, True
    )[1]


@pytest.mark.parametrize(
    ("counter", "key", "output"),
    [  # the known-answer vectors published with Random123
        ((0, 0, 0, 0), (0, 0), (0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8)),
        ((WORD,) * 4, (WORD,) * 2, (0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD)),
        (
            (0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344),
            (0xA4093822, 0x299F31D0),
            (0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1),
        ),
    ],
)
def test_the_oracle_is_philox(counter, key, output):
    assert philox(counter, key) == output


@pytest.mark.usefixtures("kernels")
def test_a_bit_flips_exactly_at_its_published_number():
    dither = (0x6627E8D5 ^ 0xE169C58D ^ 0xBC57AC4C ^ 0x9B00DBD8) & 0xFFFF
    for k, half in enumerate([0xE8D5, 0x6627, 0xC58D, 0xE169, 0xAC4C, 0xBC57, 0xDBD8, 0x9B00]):
        number = half << 16 | dither
        at, above = (kernel_bits(torch.ones(8), 0, 0, n / 2**32) for n in (number, number + 1))
        assert (at.item() >> k & 1, above.item() >> k & 1) == (1, 0)


@pytest.mark.usefixtures("kernels")
@all_dtypes
@pytest.mark.parametrize("p", [1e-5, 0.1, 0.5, 0.99999, 1])
@pytest.mark.parametrize("count", [1, 255, 300_007])
def test_kernels_draw_the_oracles_bits(count, p, dtype, threads):
    seed, stream = 0x299F31D0A4093822, 0x85A308D3243F6A88
    expected = expected_bits(seed, stream, count, p)
    for thread_count, form in (1, "contiguous"), (3, "misaligned"):
        threads(thread_count)
        x = in_form(torch.ones(count, dtype=dtype), form)
        assert torch.equal(kernel_bits(x, seed, stream, p), expected)


@pytest.mark.usefixtures("kernels")
def test_augments_noise_is_box_muller_on_the_oracles_words():
    images, augment = torch.full((3, 5, 37, 41), 0.5), fastreg.Augment(noise=0.0625)
    params = augment.sample(images)
    seed, stream = params.noise_key.tolist()
    index, planes = np.arange(images[:, 0].numel(), dtype=np.uint64), []
    for group in stream, stream + 1:
        counter = (index * 0 + (group & WORD), index * 0 + (group >> 32), index, index * 0)
        u = ((np.stack(philox(counter, (seed & WORD, seed >> 32))) >> 9) + 0.5) / 2**23
        radius, angle = np.sqrt(-2 * np.log(u[::2])), 2 * np.pi * u[1::2]
        planes += [radius[k] * f(angle[k]) for k in (0, 1) for f in (np.cos, np.sin)]
    noise = torch.tensor(np.stack(planes[:5])).view(5, 3, 37, 41).transpose(0, 1)
    assert_close(augment(images, params=params), 0.5 + 0.0625 * noise)


@pytest.mark.usefixtures("backend")
class TestStatistics:
    @staticmethod
    def kept(count, p):
        return fastreg.dropout(torch.ones(count, dtype=torch.bfloat16), p) != 0

    @pytest.mark.parametrize("p", [0.001, 0.1, 0.5, 0.9])
    def test_rate_at_each_position(self, p):
        dropped = ~self.kept(2**21, p).view(-1, 256)
        assert stats.binomtest(int(dropped.sum()), dropped.numel(), p).pvalue > SIGNIFICANCE
        rows = len(dropped)
        score = ((dropped.sum(0) - rows * p) ** 2 / (rows * p * (1 - p))).sum().item()
        assert SIGNIFICANCE < stats.chi2(256).cdf(score) < 1 - SIGNIFICANCE

    def test_byte_patterns(self):
        bits = fastreg.dropout_with_mask(torch.ones(2**22), 0.4)[1].bits
        chance = [0.6 ** b.bit_count() * 0.4 ** (8 - b.bit_count()) for b in range(256)]
        counts = bits.bincount(minlength=256).tolist()
        assert stats.chisquare(counts, np.array(chance) * len(bits)).pvalue > SIGNIFICANCE

    def test_no_correlation_at_any_shift(self):
        count = 2**18
        a, b = (torch.fft.rfft(self.kept(count, 0.5).double() * 2 - 1) for _ in range(2))
        limit = 6.5 * math.sqrt(count)
        assert torch.fft.irfft(a * b.conj()).abs().max() < limit
        assert torch.fft.irfft(a * a.conj())[1:].abs().max() < limit

    @pytest.mark.large
    def test_a_tiny_probability(self):
        dropped = sum(int((~self.kept(10**7, 1e-5)).sum()) for _ in range(10))
        assert stats.binomtest(dropped, 10**8, 1e-5).pvalue > SIGNIFICANCE
