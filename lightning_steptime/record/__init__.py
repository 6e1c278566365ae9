"""A run as plain data: marks, rows, their bounded digest, and the file that holds them."""
