"""The two papers' own methods, and their published figures."""
