"""This package is all that travels to a target, zipped as `gpuhop/` inside `runner.pyz`.

It runs on Python 3.6 with the standard library alone, and its imports are relative.
"""
