"""A second engine for byte-level BPE, which gives the ids of `tokenizers` in far less time."""
