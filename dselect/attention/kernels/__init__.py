"""The OpenCL C sources of attention."""
