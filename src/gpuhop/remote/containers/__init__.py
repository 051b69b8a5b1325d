"""This package pulls images and runs commands in Apptainer, Pyxis, an EDF, Docker or Podman."""
