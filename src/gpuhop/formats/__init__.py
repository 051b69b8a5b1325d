"""The job folder and the messages of the runner. Runs on Python 3.6."""
