"""The views of a folder of runs: a live local page, and the same page as one file."""
