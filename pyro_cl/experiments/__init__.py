"""Running methods over streams and seeds, and showing the results."""
