"""The audit's exception type."""


class AuditError(ValueError):
    """The model, its data or the plan cannot be used as given."""
