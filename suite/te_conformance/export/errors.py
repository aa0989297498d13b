"""The exception that an export raises."""


class Inexpressible(Exception):
    """A trainer cannot run a plan as it is."""
