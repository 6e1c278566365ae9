"""Measures time, with torch but without Lightning: the timeline, its clocks, and probes."""
