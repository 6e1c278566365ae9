"""What both callbacks need from Lightning, in either of its packages."""
