"""A run's measurements as plain data, and the files that store them, which are called its record.

A record has rows (the times of a step, or of a stretch between steps) and facts (values for the whole run, such as its
settings). A digest is a summary of the rows in bounded memory.
"""
