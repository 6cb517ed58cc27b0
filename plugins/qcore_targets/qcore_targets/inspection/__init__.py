"""What runs on the chip, what leaves it, and what to do about that."""
