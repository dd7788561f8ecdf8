"""Background work: the jobs, and the scheduler that shares them among nodes."""
