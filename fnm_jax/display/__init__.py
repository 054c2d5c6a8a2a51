"""Text and HTML summaries, VTK export, and the geometry that plots are drawn from."""
