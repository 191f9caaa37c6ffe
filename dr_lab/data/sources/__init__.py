"""Reads a data set as it lies on disk, and gives a manifest of its images and labels."""
