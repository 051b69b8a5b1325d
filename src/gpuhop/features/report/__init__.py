"""`report` turns a job's files into a table, a CSV file or a page through this package."""
