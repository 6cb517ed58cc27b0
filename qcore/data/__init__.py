"""What readers of samples are made of."""

from qcore.data.delimited import CsvLayout
from qcore.data.pixels import read_images
from qcore.data.sound import audio_length, read_audio
from qcore.data.ultralytics import Ultralytics
from qcore.execute.padding import has_mask, real_rows, without_padding
from qcore.execute.samples import spread
from qcore.folders import AUDIO, CSV, IMAGES, TEXT, count_files, list_files
from qcore.plugin.usercode import load_function

__all__ = [
    "AUDIO",
    "CSV",
    "IMAGES",
    "TEXT",
    "CsvLayout",
    "Ultralytics",
    "audio_length",
    "count_files",
    "has_mask",
    "list_files",
    "load_function",
    "read_audio",
    "read_images",
    "real_rows",
    "spread",
    "without_padding",
]
