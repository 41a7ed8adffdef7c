"""DICOM, which needs the extra `fslfast[dicom]`."""

import io
import warnings
from contextlib import suppress
from typing import Any

import numpy as np

from fsl_fast._utils.errors import UnreadableImageError
from fsl_fast.io.image_formats import not_read
from fsl_fast.io.image_limits import check_size
from fsl_fast.io.raw_images import Bands, RawImage, band_indices, unclear_stack

BARE_STARTS = (b"\x08\0\0\0", b"\x08\0\x05\0", b"\x08\0\x08\0", b"\x08\0\x16\0")  # of old files, with no preamble
DEFLATED = b"1.2.840.10008.1.2.1.99"  # the transfer syntax
IMPLICIT_LITTLE_ENDIAN = "1.2.840.10008.1.2"

# Scanners break many of the standard's rules for text and identifiers, which does no harm to the picture.
warnings.filterwarnings("ignore", module=r"pydicom\.(valuerep|charset)")


def is_dicom(content: bytes) -> bool:
    return content[128:132] == b"DICM" or content.startswith(BARE_STARTS)


class Dicom:
    """A DICOM file whose header has been read."""

    def __init__(self, content: bytes, name: str) -> None:
        try:
            import pydicom
        except ImportError as error:
            raise not_read(name, "DICOM", "To read it: pip install 'fslfast[dicom]'") from error
        if DEFLATED in content[:2048]:  # pydicom would inflate all of it before its size can be checked
            raise not_read(name, "deflated DICOM", "Save it uncompressed, for example with dcmconv +te.")
        self.name = name
        try:
            self.dataset: Any = pydicom.dcmread(io.BytesIO(content), force=True)
        except (pydicom.errors.InvalidDicomError, pydicom.errors.BytesLengthException) as error:
            raise ValueError(str(error)) from error
        if not self.dataset.get("Rows") or not self.dataset.get("Columns"):
            raise UnreadableImageError(f"{name} is a DICOM file that holds no picture. Remove it.")
        if "TransferSyntaxUID" not in self.dataset.file_meta:
            self.dataset.file_meta.TransferSyntaxUID = IMPLICIT_LITTLE_ENDIAN
        self.colour_model = self.dataset.get("PhotometricInterpretation", "MONOCHROME2")
        self.bands_per_frame = 1 if self.colour_model.startswith("MONOCHROME") else 3
        self.frame_count = int(self.dataset.get("NumberOfFrames") or 1)

    def decoded_bytes(self, frame_count: int = 3) -> int:
        value_bytes = 8 if self._is_rescaled else max(self.dataset.get("BitsAllocated", 16) // 8, 1)
        band_count = self.bands_per_frame * min(frame_count, self.frame_count)
        return int(self.dataset.Rows * self.dataset.Columns * band_count * value_bytes)

    def read(self, bands: Bands) -> RawImage:
        """Decode the frames that hold these bands, in the units of the modality, such as Hounsfield's."""
        if self.frame_count > 1 and bands is None:
            raise unclear_stack(self.name, f"{self.frame_count} frames")
        band_count = self.frame_count * self.bands_per_frame
        places = [divmod(index, self.bands_per_frame) for index in band_indices(bands, band_count, self.name)]
        used = {frame for frame, _ in places}
        check_size(self.dataset.Columns, self.dataset.Rows, self.decoded_bytes(len(used)), self.name)
        frames = {frame: np.atleast_3d(self._decode(frame)) for frame in used}
        padding = self.dataset.get("PixelPaddingValue")
        return RawImage(
            [frames[frame][..., sample] for frame, sample in places],
            band_count,
            has_slices=self.frame_count > 1,
            is_negative=self.colour_model == "MONOCHROME1",
            declared_range=self._declared_range(),
            no_data=float(self._rescale(np.array([padding]))[0]) if isinstance(padding, int) else None,
        )

    def _decode(self, frame: int) -> np.ndarray:
        from pydicom.pixels import apply_color_lut, get_decoder, pixel_array

        syntax = self.dataset.file_meta.TransferSyntaxUID
        remedy = "Install its decoder (pip install python-gdcm), or save it uncompressed."
        if not get_decoder(syntax).is_available:
            raise not_read(self.name, f"DICOM in {syntax.name}", remedy)
        try:
            values = pixel_array(self.dataset, index=frame)
        except RuntimeError as error:
            if "not support" in str(error):
                raise not_read(self.name, f"DICOM in {syntax.name}", remedy) from error
            raise
        if self.colour_model == "PALETTE COLOR":
            colours = apply_color_lut(values, self.dataset)
            return (colours >> 8 if colours.max() > 255 else colours).astype(np.uint8)
        if self.dataset.BitsAllocated == 1:
            return values * np.uint8(255)
        return self._rescale(values)

    def _holder_of(self, group: str) -> Any:
        """Return the part of the file that holds a group of settings. Enhanced DICOM keeps each in a sequence."""
        for groups in ("SharedFunctionalGroupsSequence", "PerFrameFunctionalGroupsSequence"):
            with suppress(AttributeError, IndexError):
                return getattr(getattr(self.dataset, groups)[0], group)[0]
        return self.dataset

    @property
    def _is_rescaled(self) -> bool:
        holder = self._holder_of("PixelValueTransformationSequence")
        slope, intercept = holder.get("RescaleSlope") or 1, holder.get("RescaleIntercept") or 0
        return self.bands_per_frame == 1 and (bool(holder.get("ModalityLUTSequence")) or slope != 1 or intercept != 0)

    def _rescale(self, values: np.ndarray) -> np.ndarray:
        from pydicom.pixels import apply_modality_lut

        if not self._is_rescaled:
            return values
        return apply_modality_lut(values, self._holder_of("PixelValueTransformationSequence"))

    def _declared_range(self) -> tuple[float, float] | None:
        """Return the window that a viewer would show, or else the range of a depth that is less than its type's."""
        holder = self._holder_of("FrameVOILUTSequence")
        if holder.get("WindowWidth") and holder.get("WindowCenter") is not None:
            centre, width = float(np.ravel(holder.WindowCenter)[0]), float(np.ravel(holder.WindowWidth)[0])
            if width > 1:
                return centre - width / 2, centre + width / 2 - 1
        bits = self.dataset.get("BitsStored", 16)
        if bits < 16 and not self.dataset.get("PixelRepresentation") and not self._is_rescaled:
            return 0, 2**bits - 1
        return None
