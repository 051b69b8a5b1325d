"""Turn a job's files and a trace's figures into tables, advice and pages."""
