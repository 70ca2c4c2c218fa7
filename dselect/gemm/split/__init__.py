"""One product over several devices."""
