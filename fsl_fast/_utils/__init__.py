"""Errors, atomic files, random numbers, devices and the process group."""
