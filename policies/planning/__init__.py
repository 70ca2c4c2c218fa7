"""How earliest finish decides."""
