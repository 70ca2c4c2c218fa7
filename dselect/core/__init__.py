"""Tasks, their states, and the scheduler that takes them from a caller to a back end."""
