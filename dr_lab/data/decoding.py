"""The one decoder, for training and prediction: any supported file to 8-bit RGB."""

import io
import warnings
from dataclasses import dataclass

import cv2
import numpy as np
from PIL import Image, UnidentifiedImageError

MAX_PIXELS = 150_000_000
MAX_FILE_BYTES = 1_000_000_000
FORMATS = ("JPEG", "PNG", "BMP", "TIFF", "WEBP")
_REDUCED_JPEG = {8: cv2.IMREAD_REDUCED_COLOR_8, 4: cv2.IMREAD_REDUCED_COLOR_4, 2: cv2.IMREAD_REDUCED_COLOR_2}

# A failure is reported with its file's name; OpenCV's own line has none.
cv2.utils.logging.setLogLevel(cv2.utils.logging.LOG_LEVEL_SILENT)
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


class UnreadableImageError(Exception):
    pass


@dataclass(frozen=True)
class Decoded:
    pixels: np.ndarray
    width: int  # of the original
    height: int


def decode(content: bytes, least_side: int | None = None) -> Decoded:
    """A JPEG is decoded at a fraction of its size, if `least_side` pixels then remain."""
    if content[128:132] == b"DICM":
        pixels = _dicom(content)
        return Decoded(pixels, pixels.shape[1], pixels.shape[0])
    kind, width, height = _header(content)
    _check_size(width, height)
    # Only JPEG averages when it reduces; other formats skip pixels, which erases thin lines.
    factors = [
        f for f in _REDUCED_JPEG if kind in ("JPEG", "MPO") and least_side and min(width, height) >= f * least_side
    ]
    flags = _REDUCED_JPEG[factors[0]] if factors else cv2.IMREAD_COLOR | cv2.IMREAD_ANYDEPTH
    try:
        decoded = cv2.imdecode(np.frombuffer(content, np.uint8), flags)
    except cv2.error:
        decoded = None
    if decoded is None:
        raise UnreadableImageError(f"a truncated or damaged {kind} file")
    if (decoded.shape[1] > decoded.shape[0]) != (width > height):  # turned by its EXIF tag
        width, height = height, width
    return Decoded(cv2.cvtColor(_to_8_bits(decoded), cv2.COLOR_BGR2RGB), width, height)


def _header(content: bytes) -> tuple[str, int, int]:
    try:
        with Image.open(io.BytesIO(content), formats=FORMATS) as image:
            return str(image.format), *image.size
    except Image.DecompressionBombError:
        raise UnreadableImageError(f"over the limit of {MAX_PIXELS:,} pixels") from None
    except UnidentifiedImageError:
        raise UnreadableImageError("not a whole JPEG, PNG, BMP, TIFF, WebP or DICOM file") from None
    except (OSError, ValueError) as error:
        raise UnreadableImageError(f"a truncated or damaged file ({error})") from None


def _check_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise UnreadableImageError(f"{width} × {height} is over the limit of {MAX_PIXELS:,} pixels")


def _to_8_bits(pixels: np.ndarray) -> np.ndarray:
    if pixels.dtype == np.uint8:
        return pixels
    if pixels.dtype == np.uint16:
        # Scanners store 10 to 14 bits in 16, so the depth is that of the brightest pixel.
        return _stretch(pixels, 0, 2 ** max(int(pixels.max()).bit_length(), 8) - 1)
    return _stretch(pixels, pixels.min(), pixels.max())


def _stretch(pixels: np.ndarray, low: float, high: float) -> np.ndarray:
    scaled = (pixels.astype(np.float32) - float(low)) * (255 / (float(high) - float(low) or 1))
    return np.nan_to_num(scaled).round().clip(0, 255).astype(np.uint8)


def _dicom(content: bytes) -> np.ndarray:
    import pydicom
    from pydicom.pixels import apply_color_lut, apply_modality_lut, apply_voi_lut

    try:
        file = pydicom.dcmread(io.BytesIO(content))
        _check_size(file.Columns, file.Rows)
        if int(file.get("NumberOfFrames") or 1) > 1:
            raise UnreadableImageError("a DICOM file with several frames")
        if file.PhotometricInterpretation == "PALETTE COLOR":
            return _to_8_bits(apply_color_lut(file.pixel_array, file))
        if file.SamplesPerPixel == 3:
            return _to_8_bits(file.pixel_array)
        values = apply_modality_lut(file.pixel_array, file)
        if file.get("WindowWidth") and file.get("VOILUTFunction", "LINEAR") != "SIGMOID":
            # The window's own ends are black and white, whether or not a pixel reaches them.
            centre, width = (float(np.ravel(file[tag].value)[0]) for tag in ("WindowCenter", "WindowWidth"))
            grey = _stretch(values, centre - width / 2, centre + width / 2 - 1)
        else:
            values = apply_voi_lut(values, file)
            grey = values if values.dtype == np.uint8 else _stretch(values, values.min(), values.max())
    except UnreadableImageError:
        raise
    except Exception as error:  # pydicom and its codecs share no error class
        raise UnreadableImageError(f"a truncated or damaged DICOM file ({str(error).splitlines()[0]})") from None
    return cv2.cvtColor(255 - grey if file.PhotometricInterpretation == "MONOCHROME1" else grey, cv2.COLOR_GRAY2RGB)
