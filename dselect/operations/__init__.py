"""What the built-in operations, `gemm` and `attention`, share."""
