"""Decide at run time which device runs each piece of work."""
