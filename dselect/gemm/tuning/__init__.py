"""Configurations that have been measured on a live device."""
