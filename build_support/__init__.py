"""What builds tdmer. It is in the sdist, and is not installed."""
