"""Config, records, snapshots, and the life of a job."""
