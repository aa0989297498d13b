"""Work on several ranks."""
