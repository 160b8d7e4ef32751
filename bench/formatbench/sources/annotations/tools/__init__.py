"""Importers for the exports of annotation tools, and for KITTI. Each only parses its files to entries."""
