"""Reads users' files into tables. Keep this file free of imports: `input_files` loads at each parse of the workflow."""
