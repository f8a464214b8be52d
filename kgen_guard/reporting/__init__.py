"""Turns the folder of a loop, an audit or a comparison into a page, and into JSON, CSV, Markdown and JUnit XML."""
