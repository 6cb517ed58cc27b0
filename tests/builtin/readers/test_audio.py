import wave

import numpy as np
import pytest
import torch

from qcore import InputError, ValueType, read_samples

soundfile = pytest.importorskip("soundfile")


def tone(rate, seconds=0.5):
    return 0.5 * np.sin(2 * np.pi * 440 * np.arange(int(rate * seconds)) / rate)


def record(path, waveform, rate=16000):
    with wave.open(str(path), "wb") as file:
        file.setparams((np.atleast_2d(waveform.T).shape[0], 2, rate, 0, "NONE", ""))
        file.writeframes((waveform * 32768).round().astype("<i2").tobytes())


def test_recordings_keep_their_values_lengths_and_rate(model, tmp_path):
    record(tmp_path / "1.WAV", tone(8000), 8000)
    soundfile.write(tmp_path / "2.flac", tone(8000, 0.25), 8000, "PCM_24")
    (tmp_path / "metadata.csv").write_text("file,text")
    samples = read_samples(tmp_path, model(x=("batch", "time")))
    np.testing.assert_allclose(samples[0]["x"], [tone(8000)], atol=2e-5)
    np.testing.assert_allclose(samples[1]["x"], [tone(8000, 0.25)], atol=2e-7)
    assert samples.notes == ["audio: mono, 8000 Hz, not resampled, whole recordings"]


def test_mixed_rates_are_refused_until_a_rate_is_given(model, tmp_path):
    pytest.importorskip("soxr")
    record(tmp_path / "1.wav", tone(16000))
    record(tmp_path / "2.wav", tone(44100), 44100)
    with pytest.raises(InputError, match=r'2\.wav" has 44100 Hz.*audio:rate=16000'):
        read_samples(tmp_path, model(x=("batch", "time")))
    (feed,) = read_samples(tmp_path, model(x=("batch", "time")), reader="audio:rate=16000")
    np.testing.assert_allclose(feed["x"][:, 200:-200], [tone(16000)[200:-200]] * 2, atol=1e-3)


def test_channels_layout_and_type_come_from_the_model(model, tmp_path):
    stereo = np.stack([tone(16000), tone(16000) / 2], 1)
    record(tmp_path / "a.wav", stereo)
    for kind, expected, tolerance in [
        (("n", 1, "t"), stereo.mean(1)[None], 2e-5),
        (("n", 2, "t"), stereo.T, 2e-5),
        (("n", "t", 2), stereo, 2e-5),
        (ValueType(torch.int16, ("n", "t", 2)), (stereo * 32768).round(), 0),
    ]:
        np.testing.assert_allclose(read_samples(tmp_path, model(x=kind))[0]["x"], [expected], atol=tolerance)


def test_long_recordings_are_cut_into_clips_and_short_ones_padded_to_a_fixed_length(model, tmp_path):
    record(tmp_path / "1.wav", tone(16000))
    record(tmp_path / "2.wav", tone(16000)[:1000])
    (feed,) = read_samples(tmp_path, model(x=("batch", 3000)))
    expected = [*tone(16000)[:6000].reshape(2, 3000), np.pad(tone(16000)[:1000], (0, 2000))]
    np.testing.assert_allclose(feed["x"], expected, atol=2e-5)
    clips = read_samples(tmp_path, model(x=("batch", "time")), reader="audio:seconds=0.125")
    assert [feed["x"].shape for feed in clips] == [(4, 2000), (1, 1000)]
    assert read_samples(tmp_path, model(x=("batch", "time")), limit=1).size == 1


@pytest.mark.parametrize(
    ("inputs", "reader", "message"),
    [
        ({"x": ("batch", 80, 3000)}, None, "no waveform; compute its features"),
        ({"x": ValueType(torch.int64, ("batch", "length"))}, None, "no waveform"),
        ({"x": ("batch", "time"), "state": (2, 64)}, None, "a model with one input"),
        ({"x": ("batch", 400)}, "audio:seconds=1", "cannot be chosen"),
        ({"x": ("batch", 400)}, "audio:rate=0", "above 0"),
    ],
)
def test_what_does_not_fit_a_waveform_is_refused(model, tmp_path, inputs, reader, message):
    record(tmp_path / "a.wav", tone(16000))
    with pytest.raises(InputError, match=message):
        read_samples(tmp_path, model(**inputs), reader=reader)


@pytest.mark.parametrize(("declared", "shape"), [(("t",), (8000,)), (("t", 1), (8000, 1)), ((2, None), (2, 8000))])
def test_a_model_without_a_batch_axis_gets_whole_recordings(model, tmp_path, declared, shape):
    for name in "abc":
        record(tmp_path / f"{name}.wav", tone(16000))
    samples = read_samples(tmp_path, model(x=declared))
    assert (samples.size, [feed["x"].shape for feed in samples]) == (3, [shape] * 3)


def test_a_float_recording_may_overshoot_but_not_be_on_another_scale(model, tmp_path):
    soundfile.write(tmp_path / "a.wav", 2.6 * tone(16000), 16000, "FLOAT")
    assert float(read_samples(tmp_path, model(x=("n", "t")))[0]["x"].max()) == pytest.approx(1.3)
    soundfile.write(tmp_path / "a.wav", 40000 * tone(16000), 16000, "FLOAT")
    with pytest.raises(InputError, match=r'a\.wav" has float values up to 20000.*32768'):
        read_samples(tmp_path, model(x=("n", "t")))
