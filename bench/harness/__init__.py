"""What the detection benchmarks share: classifiers, examples and measures."""
