"""Run:ai, through the user's own `runai`, with job folders on storage that its pods mount."""
