"""A config becomes a job: its model, its data and its plan."""
