"""Say why a job failed, from its log."""
