"""What is done to a target, with a folder for each subject."""
