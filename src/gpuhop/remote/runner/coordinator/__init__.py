"""The coordinator owns the queue of tasks, the deadline and the journal."""
