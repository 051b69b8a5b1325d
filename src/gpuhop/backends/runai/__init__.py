"""This backend runs jobs through the user's own `runai`, with job folders on storage that the pods mount."""
