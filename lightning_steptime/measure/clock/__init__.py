"""The clocks, the timeline of marks, and the reducer that turns marks into rows."""
