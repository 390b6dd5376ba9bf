"""The forward kernel: its schedule, its products, its folds and its results."""
