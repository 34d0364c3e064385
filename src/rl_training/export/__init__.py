"""A trained policy outside the library: as ONNX, and as a video."""
