"""How large an image may be once it is decoded. Each reader checks its header before it decodes anything."""

from PIL import Image

from fsl_fast._utils.errors import ImageTooLargeError

MAX_DECODED_BYTES = 1 << 30


def check_size(width: int, height: int, byte_count: int, name: str) -> None:
    if Image.MAX_IMAGE_PIXELS and width * height > 2 * Image.MAX_IMAGE_PIXELS:
        raise too_many_pixels(name)
    if byte_count > MAX_DECODED_BYTES:
        raise ImageTooLargeError(
            f"{name} takes {byte_count:,} bytes once decoded, and the limit is {MAX_DECODED_BYTES:,}. "
            "Scale it down, or cut it into tiles."
        )


def too_many_pixels(name: str) -> ImageTooLargeError:
    """Return the error for an image over Pillow's limit, which is twice the size at which Pillow warns."""
    return ImageTooLargeError(f"{name} has over {2 * (Image.MAX_IMAGE_PIXELS or 0):,} pixels. Scale it down.")
