"""Functions and methods that internal/gen writes from the op records."""
