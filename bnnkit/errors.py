"""The one exception of our own. Bad input raises `ValueError` or `TypeError`."""


class DivergenceError(RuntimeError):
    """A run blew up and cannot go on. `chain` and `step` say where, counting from 0."""

    def __init__(self, message: str, chain: int | None = None, step: int | None = None) -> None:
        super().__init__(message)
        self.chain = chain
        self.step = step
