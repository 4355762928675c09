"""How fast the guard runs. This needs only a runtime, and runs on JetPack 6."""
