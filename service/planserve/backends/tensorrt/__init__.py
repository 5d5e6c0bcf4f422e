"""The GPU and DLA back end: the only code that imports TensorRT."""
