"""The commands. Each reads as its stages in order."""

__all__ = ["calibrate", "check", "demo", "pack"]  # imported one at a time, as `check` runs without torch
