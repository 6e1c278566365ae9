"""Times a run: clocks, the timeline of marks (timestamped events), and their reduction to a row of timings per step."""
