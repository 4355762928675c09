"""What the guard catches, beside the papers' methods and the peers."""
