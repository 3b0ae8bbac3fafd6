"""Objectives, and the back ends that differentiate them for all chains at once."""
