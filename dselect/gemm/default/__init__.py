"""Where `matmul` runs a product when it is given no policy."""
