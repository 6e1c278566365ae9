"""The report, and its text, page, trace and comparison."""
