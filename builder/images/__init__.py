"""The user's data: its forms, its labels, its splits, and benign changes to it."""
