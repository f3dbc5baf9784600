"""A run of a job, and the folder that it leaves."""
