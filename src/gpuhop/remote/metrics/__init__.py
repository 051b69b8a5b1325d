"""These modules read a task's metrics from its log and its logger files, for reports and for the runner."""
