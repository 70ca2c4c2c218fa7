"""Matrix products on whichever device is fastest."""
