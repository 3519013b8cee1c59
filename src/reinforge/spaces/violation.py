"""The error for a value that breaks the contract between an env and its spaces."""


class SpaceViolation(Exception):
    """An env's value does not fit its space. `row` is its place in the batch, and the caller adds the env's name."""

    def __init__(self, message: str, row: int | None = None) -> None:
        super().__init__(message)
        self.row = row
