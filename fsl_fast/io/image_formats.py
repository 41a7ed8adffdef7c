"""Which files are photos, which of their formats are read, and what to tell the owner of any other."""

import re
from typing import NamedTuple

from fsl_fast._utils.errors import UnreadableImageError

JPEG_START = b"\xff\xd8\xff"
PNG_START = b"\x89PNG"


def _words(text: str) -> tuple[str, ...]:
    return tuple(text.split())


# Pillow's readers, with those last that know their files by no signature. EPS is left out since Pillow would run it,
# and IPTC since it may hold an EPS. The other absent ones recognise a file, but cannot decode it.
PILLOW_FORMATS = _words(
    "JPEG PNG WEBP BMP TIFF GIF PPM AVIF HEIF JPEG2000 PSD QOI SGI SUN DDS FITS XBM XPM ICNS ICO CUR BLP DCX PCX "
    "DIB FLI FTEX GBR MCIDAS MSP PIXAR XVTHUMB IM IMT PCD SPIDER TGA"
)
READ_SUFFIXES = _words(
    ".jpg .jpeg .jpe .jfif .mpo .png .apng .webp .bmp .dib .gif .avif .heic .heif .hif .tif .tiff .btf .tf8 .lsm "
    ".ppm .pgm .pbm .pnm .pfm .jp2 .j2k .j2c .jpc .jpf .jpx .psd .qoi .tga .pcx .dcx .dds .sgi .rgb .rgba .bw .ras "
    ".im .pxr .xbm .xpm .fits .fts .dcm .dicom"
)


class UnreadFormat(NamedTuple):
    """A kind of sound file that is not read."""

    kind: str
    remedy: str
    suffixes: tuple[str, ...] = ()  # only those that mean a photo, as .raw and .hdr need not
    signature: bytes | None = None  # a pattern for the start of the file

    def error(self, name: str) -> UnreadableImageError:
        return not_read(name, self.kind, self.remedy)


CONVERT = "Convert it to PNG or TIFF."
CAMERA_RAW = UnreadFormat(
    "camera RAW",
    "Export it as JPEG or TIFF, for example with darktable or rawpy.",
    _words(
        ".dng .cr2 .cr3 .crw .nef .nrw .arw .sr2 .srf .raf .orf .rw2 .rwl .pef .srw .x3f .3fr .fff .iiq .erf .kdc "
        ".dcr .mef .mos .mrw .gpr"
    ),
    rb"II\*\x00....CR\x02|....ftypcrx |FUJIFILMCCD|IIR[OS]|MMOR|IIU\x00|FOVb|\x00MRM|II....HEAPCCDR",
)
UNREAD_FORMATS = (
    CAMERA_RAW,
    UnreadFormat("JPEG XL", "Convert it to PNG, for example with djxl.", (".jxl",), rb"\xff\x0a|\x00\x00\x00\x0cJXL "),
    UnreadFormat("JPEG XR", CONVERT, (".jxr", ".wdp", ".hdp"), rb"II\xbc"),
    UnreadFormat("JPEG-LS", CONVERT, (".jls",), rb"\xff\xd8\xff\xf7"),
    UnreadFormat(
        "high dynamic range",
        "Convert it to TIFF, for example with oiiotool.",
        (".exr", ".dpx"),
        rb"v/1\x01|#\?RADIANCE|#\?RGBE|SDPX|XPDS",
    ),
    UnreadFormat(
        "a whole slide",
        "Export tiles of it as PNG or TIFF, for example with QuPath or OpenSlide.",
        _words(".svs .ndpi .mrxs .scn .bif .vms .vmu .vsi .qptiff .svslide .isyntax"),
    ),
    UnreadFormat(
        "a microscope's own",
        "Export each plane as TIFF, for example with Fiji or bfconvert.",
        _words(".czi .nd2 .lif .oib .oir .zvi .ims .dm3 .dm4 .mrc"),
        rb"ZISRAWFILE|\xda\xce\xbe\x0a",
    ),
    UnreadFormat(
        "a medical volume",
        "Export its slices as PNG or TIFF, for example with SimpleITK.",
        _words(".nii .nii.gz .nrrd .mha .mhd"),
        rb"NRRD000|.{344}n\+1\x00",
    ),
    UnreadFormat("a map raster", "Convert it to TIFF with gdal_translate.", (".ecw", ".sid", ".ntf", ".nitf")),
    UnreadFormat("a rare kind of picture", CONVERT, _words(".pam .bpg .flif .xcf .psb"), rb"P7\nWIDTH|gimp xcf"),
    UnreadFormat(
        "a document or a vector drawing",
        "Export its picture as PNG.",
        signature=rb"%PDF|%!PS|\xc5\xd0\xd3\xc6|\xd7\xcd\xc6\x9a|(<\?xml.{0,300})?<svg",
    ),
    UnreadFormat(
        "a video",
        "Export its frames as JPEG, for example with ffmpeg.",
        signature=rb"....ftyp(isom|mp4|qt  )|RIFF....AVI |\x1aE\xdf\xa3|\x00\x00\x01[\xb3\xba]",
    ),
)
SUFFIXES = READ_SUFFIXES + tuple(suffix for unread in UNREAD_FORMATS for suffix in unread.suffixes)
DEEP_JPEG_FRAME = re.compile(rb"\xff[\xc1-\xc3]\x00[\x0b\x11][\x09-\x10]")  # the header of a frame of 9 to 16 bits


def not_read(name: str, kind: str, remedy: str = CONVERT) -> UnreadableImageError:
    return UnreadableImageError(f"{name} is in a format that is not read ({kind}). {remedy}")


def check_format(content: bytes, name: str) -> None:
    """Refuse a format that is not read. Many are TIFFs that begin with a preview, which would pass for the photo."""
    for unread in UNREAD_FORMATS:
        if unread.signature and re.match(unread.signature, content, re.DOTALL):
            raise unread.error(name)
    # A JPEG or a PNG is read under any name. An .mrxs is a JPEG too, but only the preview of the slide beside it.
    if content.startswith((JPEG_START, PNG_START)) and not name.lower().endswith(".mrxs"):
        return
    for unread in UNREAD_FORMATS:
        if name.lower().endswith(unread.suffixes):
            raise unread.error(name)


def undecodable(content: bytes, name: str, error: Exception) -> UnreadableImageError:
    """Return the error for a file on which its decoder failed: it is of a variant that is not read, or is damaged."""
    if content.startswith(JPEG_START) and DEEP_JPEG_FRAME.search(content):
        return not_read(name, "JPEG of over 8 bits")
    if isinstance(error, NotImplementedError) or str(error).lower().startswith("unsupported"):
        return not_read(name, "a rare variant")
    has_other_suffix = re.search(r"\.\w+$", name) and not name.lower().endswith(SUFFIXES)
    if content and has_other_suffix and "cannot identify" in str(error):
        return UnreadableImageError(f"{name} is no image, or is in a format that is not read. {CONVERT}")
    return UnreadableImageError(f"{name} is not a whole image. Replace or remove it.")
