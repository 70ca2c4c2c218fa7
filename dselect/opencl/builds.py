"""Lets whoever times a call tell whether it waited for a build. It imports no driver."""

count = 0
"""Of the programs that this process has built or loaded."""
