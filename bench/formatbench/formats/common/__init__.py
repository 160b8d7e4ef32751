"""Layouts and readers that several formats share."""
