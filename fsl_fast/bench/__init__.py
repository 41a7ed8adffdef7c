"""What `fslfast bench` measures."""
