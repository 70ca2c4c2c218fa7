"""Runs a product on an OpenCL device, starting at `launch_cache`. Any module here loads PyOpenCL."""
