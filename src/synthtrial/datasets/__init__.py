"""Datasets: a table of images and a table of boxes, built by a reader or by an operation on other datasets."""
