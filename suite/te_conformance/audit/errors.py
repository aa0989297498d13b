"""What the audit raises."""


class AuditError(ValueError):
    """The model, its data or the plan cannot be used as given."""
