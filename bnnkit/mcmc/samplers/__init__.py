"""The samplers, a file each. `base.py` has their contract."""
