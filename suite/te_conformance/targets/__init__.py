"""What is under test, behind the one protocol in `base`."""
