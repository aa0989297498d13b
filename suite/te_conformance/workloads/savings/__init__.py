"""What FP8 and the options that exist to save memory or time really save."""
