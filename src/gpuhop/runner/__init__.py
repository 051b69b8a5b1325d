"""The program beside the GPUs: a coordinator and its agents. Runs on Python 3.6."""
