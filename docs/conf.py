"""This is the configuration of Sphinx, with which `make site` builds the manual as a searchable site."""

project = "gpuhop"
extensions = ["myst_parser"]
myst_heading_anchors = 3
smartquotes = False  # It would turn the two dashes of an option into one.
html_theme = "furo"
html_title = "gpuhop"
html_show_copyright = False
