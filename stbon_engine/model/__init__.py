"""Loading, patching, packing and quantizing a transformers model."""
