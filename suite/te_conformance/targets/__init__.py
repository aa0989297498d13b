"""The implementations under test, behind the protocols in `base`."""
