"""Turns stored runs into tables, curves and a web page."""
