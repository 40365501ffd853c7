"""Running torch models and watching their modules. Imported only once a caller hands one over."""
