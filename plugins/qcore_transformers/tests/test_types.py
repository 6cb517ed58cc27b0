import gguf
import numpy as np
import pytest
import torch

import qcore
from qcore.testing import sqnr

SCALAR = ["Q8_0", "Q5_1", "Q5_0", "Q4_1", "Q4_0", "IQ4_NL", "IQ4_XS", "Q6_K", "Q5_K", "Q4_K", "Q3_K", "Q2_K"]
VECTOR = ["IQ3_S", "IQ3_XXS", "IQ2_S", "IQ2_XS", "IQ2_XXS"]
NAMES = SCALAR + VECTOR


def spec_of(name, axis=1):
    format = qcore.Registry().format(name)
    return qcore.QuantSpec(kind=format, axis=axis, **format.defaults)


def weights():
    """Rows from far below the smallest float16 to large, with zeros, an outlier, and blocks of one sign."""
    rows = torch.randn(12, 512, generator=torch.Generator().manual_seed(0)) * 10.0 ** torch.arange(-9, 3)[:, None]
    rows[5], rows[6, :32], rows[7, 40], rows[8, :64] = 0, 0, 30, rows[8, :64].abs()
    return rows


def decoded_by_gguf(quantizer, rows):
    format = quantizer.spec.format
    parts = quantizer.encode(rows), quantizer.scale, quantizer.zero_point
    packed = torch.cat(format.pack(*(part.reshape(rows.numel() // format.span, -1) for part in parts)), 1)
    return gguf.dequantize(packed.reshape(len(rows), -1).numpy(), gguf.GGMLQuantizationType[format.name])


@pytest.mark.parametrize("name", NAMES)
def test_the_bytes_decode_in_the_gguf_package_to_exactly_what_is_simulated(name):
    rows, quantizer = weights(), qcore.Quantizer(spec := spec_of(name))
    assert np.array_equal(decoded_by_gguf(quantizer.fit(rows), rows), quantizer(rows))
    assert quantizer(rows).isfinite().all()

    # As a pass that trains the scales leaves them.
    noise = torch.rand(2, *quantizer.scale.shape, generator=torch.Generator().manual_seed(1)) + 0.5
    grid = spec.format.storable(spec, quantizer.scale * noise[0], quantizer.zero_point * noise[1])
    trained = qcore.Quantizer(spec, *grid, quantizer.encode(rows))
    assert np.array_equal(decoded_by_gguf(trained, rows), trained(rows))
    assert all(map(torch.equal, spec.format.storable(spec, *grid), grid))


@pytest.mark.parametrize("name", NAMES)
def test_each_bit_gives_about_six_decibels_and_the_size_is_the_files(name):
    rows, spec = weights()[9:], spec_of(name)
    quantized = qcore.Quantizer(spec).fit(rows)(rows)
    assert all(sqnr(row, found) > 6 * spec.bits - 4.5 for row, found in zip(rows, quantized, strict=True))
    count, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name]]
    assert spec.format.bits_per_weight(spec) == 8 * size / count
    assert torch.equal(qcore.Quantizer(spec_of(name, axis=0)).fit(rows.T)(rows.T), quantized.T)


@pytest.mark.parametrize("name", ["Q4_0", "Q4_1", "Q5_0", "Q5_1"])
def test_plain_rounding_is_as_accurate_as_the_gguf_packages(name):
    rows, kind = weights()[9:10], gguf.GGMLQuantizationType[name]
    theirs = torch.from_numpy(gguf.dequantize(gguf.quantize(rows.numpy(), kind), kind))
    assert sqnr(rows, qcore.Quantizer(spec_of(name)).fit(rows)(rows)) > sqnr(rows, theirs) - 0.05


def test_the_codebook_gives_each_value_its_nearest_level():
    spec, values = spec_of("IQ4_NL"), torch.linspace(-200, 200, 4003)
    levels = torch.tensor(gguf.quants.IQ4_NL.kvalues).float()
    codes = spec.format.encode(spec, values, torch.ones(()), torch.zeros(()))
    assert torch.equal((levels[codes.long()] - values).abs(), (levels - values[:, None]).abs().amin(1))


@pytest.mark.parametrize("name", NAMES)
def test_blocks_that_are_fitted_one_at_a_time_fit_in_one_file(name):
    weight, spec = weights().T, spec_of(name, axis=0)
    low, high = spec.extremes(weight)
    shares = torch.rand(2, *low.shape, generator=torch.Generator().manual_seed(2)) * 0.9 + 0.4
    ranges = zip(low.clamp(max=0) * shares[0], high.clamp(min=0) * shares[1], strict=True)
    fitted = [spec.format.fit_block(spec, *ends, weight, block) for block, ends in enumerate(ranges)]
    scale, offset = (torch.stack(parts) for parts in zip(*fitted, strict=True))
    quantizer = qcore.Quantizer(spec_of(name), scale.T, offset.T)
    assert np.array_equal(decoded_by_gguf(quantizer, weights()), quantizer(weights()))
    assert quantizer(weights()).isfinite().all()
    # All but the largest of a superblock follow their own range.
    whole = qcore.Quantizer(spec).fit(weight).scale
    assert (scale[:, 9:] != whole[:, 9:]).float().mean() > 0.6


@pytest.mark.parametrize("name", VECTOR)
def test_a_vector_gets_the_nearest_of_all_that_its_type_can_store(name):
    spec, generator = spec_of(name), torch.Generator().manual_seed(3)
    format, decoder = spec.format, getattr(gguf.quants, name)
    decoder.init_grid()
    table = torch.from_numpy(decoder.grid).flatten(0, -2)
    x = torch.randn(1, format.vector, 200, generator=generator) * spec.highest / 2.5
    costs = torch.rand(1, format.vector, 1, generator=generator) + 0.1
    codes = format.encode_vector(spec, x, torch.ones(()), torch.zeros(()), costs)
    errors = ((codes - x).square() * costs)[0].sum(0)

    # Every choice of signs, with the best vectors for each.
    signs = torch.cartesian_prod(*[torch.tensor([1.0, -1.0])] * format.vector)
    signs = signs[signs.prod(1) > 0] if format.has_parity else signs
    roots = costs[0, :, 0].sqrt()
    parts = zip((x[0].T[:, None] * signs * roots).split(table.shape[1], 2), roots.split(table.shape[1]), strict=True)
    least = sum(torch.cdist(part, table * root).amin(2).square() for part, root in parts).amin(1)
    if format.has_parity:  # the sign to turn is chosen before the vector
        assert (codes.sign().prod(1) > 0).all()
        assert errors.sum() < 1.03 * least.sum()
    else:
        torch.testing.assert_close(errors, least, rtol=1e-3, atol=0.01)
