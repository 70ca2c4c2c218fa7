"""Runs a product on an OpenCL device. `runner` is the way in; importing any module here loads PyOpenCL."""
