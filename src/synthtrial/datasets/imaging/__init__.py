"""Segmentation, compositing and image output for the operations that generate images."""
