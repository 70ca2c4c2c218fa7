"""A call of `gemm`: checked once, costed, and made into the products that kernels understand."""
