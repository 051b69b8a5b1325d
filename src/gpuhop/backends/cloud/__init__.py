"""This backend runs jobs on any provider that rents out machines with SSH."""
