"""The commands. Each reads as its stages in order."""
