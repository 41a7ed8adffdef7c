"""The page of `fslfast label`."""
