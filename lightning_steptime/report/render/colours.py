"""The colour of each bucket (a phase of the run), and of each kind of time in a restarted job, in all pictures."""

# Paul Tol's "muted" scheme for the step's buckets, which stays distinct under the common kinds of colour blindness.
COLOURS = {
    "data": "#DDCC77",
    "transfer": "#999933",
    "forward": "#88CCEE",
    "backward": "#332288",
    "comm": "#CC6677",
    "optimizer": "#44AA99",
    "callbacks": "#AA4499",
    "logging": "#117733",
    "other": "#DDDDDD",
    "setup": "#888888",
    "loader_start": "#EE7733",
    "validation": "#0077BB",
    "checkpoint": "#882255",
    "useful": "#44AA99",
    "repeated": "#CC6677",
    "overhead": "#DDCC77",
    "down": "#DDDDDD",
}
