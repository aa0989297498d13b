"""What we run on: the device, the software stack and what they are capable of."""
