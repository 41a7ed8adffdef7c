"""The flag that asks for the encoder's own crop."""

from pathlib import Path

from tests.library.parts import write_look_alikes


def test_only_a_crop_that_is_asked_for_is_taken(fslfast):
    write_look_alikes(Path("support"), "ab", range(3))
    line = "predict support --support support --backbone pixels"
    assert "cropped" not in fslfast(line)[2]
    status, _, said = fslfast(f"{line} --crop")
    assert status == 0 and "pixels, 24 px, cropped" in said
    status, _, said = fslfast(f"{line} --crop --pad")
    assert status != 0 and "Leave out --pad or --crop" in said
    status, _, said = fslfast("eval --data support --backbone pixels --crop")
    assert status != 0 and "needs --test" in said
