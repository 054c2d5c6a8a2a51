"""These modules parse mesh files of each format into a `MeshFile`."""
