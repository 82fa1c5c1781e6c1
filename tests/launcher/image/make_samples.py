"""Writes images of every kind, and a hash of what transformers' processor makes of each:

python -m tests.launcher.image.make_samples
"""

import hashlib
import io
import json
import struct
import zlib

import numpy as np
from PIL import Image, PngImagePlugin
from transformers import Qwen2VLImageProcessor
from transformers.image_utils import load_image

from tests.miniatures.vision import PROCESSOR, SAMPLES, data_url, png, png_chunk, seeded_png

WIDTH, HEIGHT = 45, 27
ADAM7 = [(0, 0, 8, 8), (0, 4, 8, 8), (4, 0, 8, 4), (0, 2, 4, 4), (2, 0, 4, 2), (0, 1, 2, 2)]
ADAM7 += [(1, 0, 2, 1)]
XMP = '<x:xmpmeta><rdf:Description tiff:Orientation="8"/></x:xmpmeta>'

# Width and height: left alone, ties to even, shrunk, grown, and the thinnest there may be.
SIZES = [(64, 96), (80, 48), (112, 144), (701, 503), (1, 1), (7, 30), (2000, 10), (3, 600)]


def saved(image, kind, **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def turned(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif


def deep_png(colour, channels, top):
    levels = np.random.RandomState(colour).randint(0, top, (HEIGHT, WIDTH * channels))
    return png(WIDTH, HEIGHT, [row.astype(">u2").tobytes() for row in levels], 16, colour)


def interlaced_png(pixels):
    passes = [pixels[y::down, x::across] for y, x, down, across in ADAM7]
    data = b"".join(b"\0" + row.tobytes() for rows in passes for row in rows)
    header = png_chunk(b"IHDR", struct.pack(">IIBBBBB", WIDTH, HEIGHT, 8, 2, 0, 0, 1))
    rest = png_chunk(b"IDAT", zlib.compress(data)) + png_chunk(b"IEND", b"")
    return b"\x89PNG\r\n\x1a\n" + header + rest


def samples():
    rgb = Image.open(io.BytesIO(seeded_png(0, WIDTH, HEIGHT)))
    grey = rgb.convert("L")
    xmp = PngImagePlugin.PngInfo()
    xmp.add_itxt("XML:com.adobe.xmp", XMP)
    return {
        "grey.png": saved(grey, "PNG"),
        "one-bit.png": saved(rgb.convert("1"), "PNG"),
        "palette.png": saved(rgb.quantize(200), "PNG"),
        "palette-clear.png": saved(rgb.quantize(13), "PNG", transparency=3),
        "alpha.png": saved(Image.merge("RGBA", [*rgb.split(), grey]), "PNG"),
        "grey-alpha.png": saved(Image.merge("LA", [grey, rgb.getchannel(0)]), "PNG"),
        "deep-grey.png": deep_png(0, 1, 400),
        "deep-grey-alpha.png": deep_png(4, 2, 65536),
        "deep.png": deep_png(2, 3, 65536),
        "deep-alpha.png": deep_png(6, 4, 65536),
        "interlaced.png": interlaced_png(np.array(rgb)),
        "turned-5.png": saved(rgb, "PNG", exif=turned(5)),
        "turned-xmp.png": saved(rgb, "PNG", pnginfo=xmp),
        "plain.jpg": saved(rgb, "JPEG"),
        "unsampled.jpg": saved(rgb, "JPEG", subsampling="4:4:4"),
        "half-sampled.jpg": saved(rgb, "JPEG", subsampling="4:2:2"),
        "progressive.jpg": saved(rgb, "JPEG", progressive=True),
        "grey.jpg": saved(grey, "JPEG"),
        "cmyk.jpg": saved(Image.merge("CMYK", [*rgb.split(), grey]), "JPEG"),
        "turned-xmp.jpg": saved(rgb, "JPEG", xmp=XMP.encode()),
        **{f"turned-{way}.jpg": saved(rgb, "JPEG", exif=turned(way)) for way in range(2, 9)},
    }


def summarise(content):
    """Rows and columns of tokens, and a hash of the patches' levels."""
    processor = Qwen2VLImageProcessor(**PROCESSOR, do_normalize=False, do_rescale=False)
    result = processor(images=[load_image(data_url(content))], return_tensors="np")
    levels = result["pixel_values"].reshape(-1, 3, 2, 256)[:, :, 0].astype(np.uint8)
    _, rows, columns = (result["image_grid_thw"][0] // 2).tolist()
    return [rows, columns, hashlib.sha256(levels.tobytes()).hexdigest()[:16]]


if __name__ == "__main__":
    SAMPLES.mkdir(exist_ok=True)
    expected = {f"{w}x{h}": summarise(seeded_png(w, w, h)) for w, h in SIZES}
    for name, content in samples().items():
        (SAMPLES / name).write_bytes(content)
        expected[name] = summarise(content)
    lines = ",\n".join(f" {json.dumps(name)}: {json.dumps(row)}" for name, row in expected.items())
    (SAMPLES / "expected.json").write_text(f"{{\n{lines}\n}}\n")
