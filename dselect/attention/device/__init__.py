"""Attention on an OpenCL device."""
