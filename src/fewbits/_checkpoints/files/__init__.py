"""Opening files, folders and hub repositories: a reader for each container."""
