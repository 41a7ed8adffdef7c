"""From bytes to images, tables and tensors: decoding, folders, zips and lists."""
