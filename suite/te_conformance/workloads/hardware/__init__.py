"""What tests the card itself."""
