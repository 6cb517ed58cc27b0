"""Photos and text that any clone has, or the user's own. None that calibrates also evaluates.

The photos are the public-domain and CC0 ones that come with scikit-image, and the text is Python's documentation.
"""

import random
import re
from pydoc_data.topics import topics

from PIL import Image, ImageOps

CALIBRATION_PHOTOS = ["astronaut", "coffee", "immunohistochemistry", "hubble_deep_field", "brick", "camera", "grass"]
EVALUATION_PHOTOS = ["chelsea", "rocket", "retina", "gravel", "coins", "clock"]
ENDINGS = (".jpg", ".jpeg", ".png", ".webp", ".bmp")


def crops(names, count):
    import skimage.data

    photos = [Image.fromarray(getattr(skimage.data, name)()).convert("RGB") for name in names]
    draw = random.Random(0)
    for photo in draw.choices(photos, k=count):
        side = round(draw.uniform(0.4, 1) * min(photo.size))
        left, top = draw.randint(0, photo.width - side), draw.randint(0, photo.height - side)
        yield photo.crop((left, top, left + side, top + side))


def open_photo(path):
    try:
        with Image.open(path) as photo:
            return ImageOps.exif_transpose(photo).convert("RGB")
    except OSError as error:
        raise SystemExit(f'the photo "{path}" cannot be read: {error}') from error


def imagenet_labels(files):
    """The class that each photo's folder names, or None if no folder names one."""
    from timm.data import ImageNetInfo

    classes = {name: number for number, name in enumerate(ImageNetInfo().label_names())}
    classes |= {f"{number:0{digits}}": number for number in range(1000) for digits in (1, 3, 4, 5)}
    labels = [classes.get(file.parent.name) for file in files]
    if set(labels) == {None}:
        return None
    if None in labels:
        raise SystemExit(
            f'"{files[labels.index(None)]}" is not in the folder of an ImageNet class, as other photos are'
        )
    return labels


def photos(folder, count):
    """`count` photos to calibrate on, others to evaluate on, and any labels of those. They open as they are used."""
    if folder is None:
        return crops(CALIBRATION_PHOTOS, count), crops(EVALUATION_PHOTOS, count), None
    files = sorted(file for file in folder.rglob("[!.]*") if file.suffix.lower() in ENDINGS)
    if len(files) <= count:
        raise SystemExit(f'"{folder}" has {len(files)} photos; it needs more than the {count} of --samples')
    random.Random(0).shuffle(files)
    return map(open_photo, files[:count]), map(open_photo, files[count:]), imagenet_labels(files[count:])


def sentences(count):
    """At most `count` to calibrate on, and as many to evaluate on."""
    text = " ".join(" ".join(topics.values()).split())
    found = sorted(set(re.findall(r"(?<=\. )[A-Z][A-Za-z ,;'’-]{40,250}\.", text)))
    random.Random(0).shuffle(found)
    return found[0::2][:count], found[1::2][:count]


def texts():
    """A long text to calibrate on, and another to evaluate on. Topics repeat paragraphs, so each is taken once."""
    paragraphs = list(dict.fromkeys("\n\n".join(topics.values()).split("\n\n")))
    half = len(paragraphs) // 2
    return "\n\n".join(paragraphs[:half]), "\n\n".join(paragraphs[half:])
