"""The release. It is not read from the metadata, which a clone on PYTHONPATH lacks."""

__version__ = "0.1.0"
