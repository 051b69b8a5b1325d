"""These modules turn a W&B sweep file into the options and the tasks of a sweep."""
